# LoRA of Gemma 3 4B on rows with images, on one GPU. Name your own rows:
#   python train.py recipes/gemma3_images_lora.yaml --dataset train.jsonl --eval_dataset valid.jsonl
# Its processor gives every image the same size, so image_max_pixels does not apply.
model_name_or_path: google/gemma-3-4b-it
cutoff_len: 4096

finetuning_type: lora
lora_rank: 16

global_batch_size: 16
num_train_epochs: 1
learning_rate: 1.0e-4
warmup_ratio: 0.03

save_total_limit: 2
