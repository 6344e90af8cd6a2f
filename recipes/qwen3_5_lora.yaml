# LoRA of Qwen3.5-9B on one GPU. It takes images too. Name your own rows:
#   python train.py recipes/qwen3_5_lora.yaml --dataset train.jsonl --eval_dataset valid.jsonl
# Its delta nets need the `kernels` extra to be fast: pip install ".[images,kernels]"
model_name_or_path: Qwen/Qwen3.5-9B
cutoff_len: 4096

finetuning_type: lora
lora_rank: 16

global_batch_size: 16
num_train_epochs: 1
learning_rate: 1.0e-4
warmup_ratio: 0.03

save_total_limit: 2
