# LoRA of a 32B image-text model on two DGX Sparks. List them in `hostfile`, put your rows and images on both, and:
#   bash launch.sh start recipes/images_32b_lora.yaml --dataset train.jsonl --eval_dataset valid.jsonl
# The frozen weights fit each node, so no `deepspeed` config is named: ZeRO-3 would only add traffic.
model_name_or_path: Qwen/Qwen2.5-VL-32B-Instruct
cutoff_len: 12288

finetuning_type: lora
lora_rank: 16
lora_dropout: 0.05

global_batch_size: 16
num_train_epochs: 1
learning_rate: 1.0e-4
warmup_ratio: 0.1

save_total_limit: 3
plot_loss: true
