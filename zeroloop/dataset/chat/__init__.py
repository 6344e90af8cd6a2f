"""From a conversation to token ids and the spans of its answers, for any chat template. Start at tokenizer.py."""
