# The quick start, which train.py reads when no model or data is named. It needs no GPU.
# It teaches a small chat model to turn a request for a table into one line of JSON.
# The rows are synthetic: model-written sentences, filled with drawn names, numbers, days and hours.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: quickstart/train.jsonl
eval_dataset: quickstart/held_out.jsonl  # other names, and the first three in other words

finetuning_type: lora
global_batch_size: 4
num_train_epochs: 2
learning_rate: 1.5e-3
warmup_steps: 3

logging_steps: 5
show_answers: 3
