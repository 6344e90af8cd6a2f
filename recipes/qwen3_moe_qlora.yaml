# 4-bit LoRA of Qwen3-30B-A3B on one GPU of 32 GiB or more, with an adapter on every expert. Name your own rows:
#   python train.py recipes/qwen3_moe_qlora.yaml --dataset train.jsonl --eval_dataset valid.jsonl
# `--lora_experts false` adapts attention alone, which saves the experts' adapters and their optimizer state.
model_name_or_path: Qwen/Qwen3-30B-A3B
cutoff_len: 4096

finetuning_type: lora
lora_rank: 16
quantization_bit: 4

global_batch_size: 16
num_train_epochs: 1
learning_rate: 1.0e-4
warmup_ratio: 0.03

save_total_limit: 2
