# A full fine-tune of a very small model on conversations of about 18,000 tokens. Name your own rows:
#   python train.py recipes/long_rows_full.yaml --dataset train.jsonl --eval_dataset valid.jsonl
# After the first steps, the line `time` says whether the time left is right for the GPU.
model_name_or_path: google/gemma-3-270m-it  # gated: accept its licence, and set HF_TOKEN
cutoff_len: 20480

finetuning_type: full
global_batch_size: 8
num_train_epochs: 3
learning_rate: 5.0e-5
warmup_ratio: 0.03

eval_strategy: epoch
save_total_limit: 2
