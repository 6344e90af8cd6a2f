# The same job at full size: LoRA on Qwen2.5-VL-32B, on two nodes. List them in `hostfile`, put the data on both, and:
#   bash launch.sh start examples/leaflets/qwen_32b.yaml
# No `deepspeed` config is named, so the fastest ZeRO stage that fits the GPUs is chosen.
model_name_or_path: Qwen/Qwen2.5-VL-32B-Instruct
dataset: runs/leaflets/data/train.jsonl
eval_dataset: runs/leaflets/data/held_out.jsonl
cutoff_len: 12288
image_max_pixels: 1806336  # 1344 x 1344, or 2,304 tokens: small print needs more than the default

finetuning_type: lora
lora_target: all
lora_rank: 16
lora_dropout: 0.05
global_batch_size: 16
num_train_epochs: 1
learning_rate: 1.0e-4
warmup_ratio: 0.1

output_dir: runs/leaflets/qwen-32b
eval_steps: 500
save_steps: 500
save_total_limit: 3
