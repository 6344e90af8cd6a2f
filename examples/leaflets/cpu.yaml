# The leaflet job in small, for a CPU. README.md beside this file has the commands.
model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
dataset: runs/leaflets/data/train.jsonl
eval_dataset: runs/leaflets/data/held_out.jsonl
image_max_pixels: 262144  # 512 x 512, which SmolVLM takes as one tile of 64 tokens

finetuning_type: lora
global_batch_size: 2
num_train_epochs: 1
learning_rate: 1.5e-3
warmup_steps: 2

output_dir: runs/leaflets/cpu
logging_steps: 4
