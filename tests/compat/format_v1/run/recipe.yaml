dataset:
- rows.jsonl
deepspeed: zero2.json
global_batch_size: 4
learning_rate: 0.0002
logging_steps: 1
lora_rank: 4
max_steps: 8
model_name_or_path: model
precision: fp32
