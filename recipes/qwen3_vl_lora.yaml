# LoRA of Qwen3-VL-8B on rows with images, on one GPU. Name your own rows:
#   python train.py recipes/qwen3_vl_lora.yaml --dataset train.jsonl --eval_dataset valid.jsonl
# An image takes one token for each 32 x 32 pixels, up to image_max_pixels.
model_name_or_path: Qwen/Qwen3-VL-8B-Instruct
cutoff_len: 4096

finetuning_type: lora
lora_rank: 16

global_batch_size: 16
num_train_epochs: 1
learning_rate: 1.0e-4
warmup_ratio: 0.03

save_total_limit: 2
