# LoRA of Gemma 4 E2B on one GPU. It takes images too. Name your own rows:
#   python train.py recipes/gemma4_lora.yaml --dataset train.jsonl --eval_dataset valid.jsonl
# The same recipe trains 26B-A4B and 31B. On one 80 GB GPU, 31B recomputes most of its layers.
model_name_or_path: google/gemma-4-E2B-it
cutoff_len: 4096

finetuning_type: lora
lora_rank: 16

global_batch_size: 16
num_train_epochs: 1
learning_rate: 1.0e-4
warmup_ratio: 0.03

save_total_limit: 2
