# LoRA on instruction data, on one GPU or a DGX Spark. final/ is the epoch with the lowest held-out loss.
#   a quick try:  python train.py recipes/dolly_lora.yaml --max_samples 200 --num_train_epochs 1
#   a profile:    python train.py recipes/dolly_lora.yaml --profile
model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
dataset: databricks/databricks-dolly-15k
val_size: 0.1
cutoff_len: 512

finetuning_type: lora
lora_rank: 16
lora_dropout: 0.05

global_batch_size: 16
num_train_epochs: 3
learning_rate: 2.0e-4
warmup_steps: 10

eval_strategy: epoch
save_strategy: epoch
load_best_model_at_end: true
plot_loss: true
