# A full fine-tune of a 7B model on one 24 GB GPU, with the weights and the optimizer in host memory.
# See first how much of that it takes:
#   zeroloop plan recipes/full_7b_offload.yaml --gpu_memory_gib 24
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
dataset: yahma/alpaca-cleaned
cutoff_len: 1024

finetuning_type: full
deepspeed: ../ds_configs/zero3_offload.json
global_batch_size: 16
num_train_epochs: 1
learning_rate: 2.0e-5
warmup_steps: 100

save_total_limit: 1
