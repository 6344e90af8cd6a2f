# LoRA of gpt-oss-20b on one 80 GB GPU, with an adapter on every expert. Name your own rows:
#   python train.py recipes/gpt_oss_lora.yaml --dataset train.jsonl --eval_dataset valid.jsonl
# The experts are published in MXFP4, and train in 16 bits.
model_name_or_path: openai/gpt-oss-20b
cutoff_len: 4096

finetuning_type: lora
lora_rank: 16

global_batch_size: 16
num_train_epochs: 1
learning_rate: 1.0e-4
warmup_ratio: 0.03

save_total_limit: 2
