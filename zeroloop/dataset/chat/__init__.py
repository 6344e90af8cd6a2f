"""From a conversation to token ids, and to the spans of its answers, for any chat template."""
