# 4-bit LoRA of a 7B model on conversations of about 20,000 tokens. Name your own rows:
#   python train.py recipes/long_rows_qlora.yaml --dataset train.jsonl --eval_dataset valid.jsonl
# 4 bits only save memory. With 40 GB or more, `--quantization_bit none` is faster.
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
cutoff_len: 20480  # the answer comes last, so a row that is cut loses it first

finetuning_type: lora
quantization_bit: 4
global_batch_size: 8
num_train_epochs: 1
warmup_ratio: 0.03

logging_steps: 1
save_total_limit: 2
