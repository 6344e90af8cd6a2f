# LoRA of Mistral Small 3.1 on one 80 GB GPU. It takes images too. Name your own rows:
#   python train.py recipes/mistral3_lora.yaml --dataset train.jsonl --eval_dataset valid.jsonl
# On a smaller GPU, add `--quantization_bit 4`.
model_name_or_path: mistralai/Mistral-Small-3.1-24B-Instruct-2503
cutoff_len: 4096

finetuning_type: lora
lora_rank: 16

global_batch_size: 16
num_train_epochs: 1
learning_rate: 1.0e-4
warmup_ratio: 0.03

save_total_limit: 2
