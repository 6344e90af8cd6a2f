# For train.py with dpo.patch applied. It needs no GPU.
# The pairs are made of the quick start's model-written rows. A rejected answer is prose, or miscounts the guests.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: pairs.jsonl
val_size: 8

dpo_beta: 0.1
global_batch_size: 4
num_train_epochs: 2
learning_rate: 5e-4

logging_steps: 5
