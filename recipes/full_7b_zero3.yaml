# A full fine-tune of a 7B model on two 80 GB GPUs, where ZeRO-2 is too tight:
#   deepspeed --num_gpus 2 train.py recipes/full_7b_zero3.yaml --dry_run
# A checkpoint takes 85 GiB, and the disk needs room for two.
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
dataset: yahma/alpaca-cleaned
dataset_split: train[:1024]
cutoff_len: 256

finetuning_type: full
deepspeed: ../ds_configs/zero3.json
global_batch_size: 2
max_steps: 8  # a trial; remove it and the split to train on everything
learning_rate: 2.0e-5

logging_steps: 1
save_total_limit: 1
