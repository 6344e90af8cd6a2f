# A 20-step full fine-tune of a small model, to see that a new machine trains and saves on all its GPUs:
#   deepspeed --num_gpus 2 train.py recipes/full_small.yaml --deepspeed ds_configs/zero3.json
# Give each ZeRO config its own --output_dir. Their losses should agree.
model_name_or_path: Qwen/Qwen2.5-0.5B-Instruct
dataset: yahma/alpaca-cleaned
dataset_split: train[:1024]
cutoff_len: 256

finetuning_type: full
global_batch_size: 8
max_steps: 20
learning_rate: 2.0e-5

logging_steps: 1
save_steps: 20
