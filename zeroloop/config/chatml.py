"""The built-in ChatML template, which `chat_template: chatml` gives to a base model."""

import os

CHATML = "chatml"
CHATML_MARKERS = ("<|im_start|>", "<|im_end|>")
# A checkpoint records this template by its name alone, so what it renders must never change.
CHATML_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def is_chatml(chat_template: str | None) -> bool:
    """Whether the setting names the built-in template. A file of that name comes first."""
    return chat_template is not None and chat_template.lower() == CHATML and not os.path.isfile(chat_template)


def with_template_markers(tokens: tuple[str, ...], chat_template: str | None) -> tuple[str, ...]:
    """`add_special_tokens`, with ChatML's markers if that is the template."""
    if not is_chatml(chat_template):
        return tokens
    missing_markers = [marker for marker in CHATML_MARKERS if marker not in tokens]
    return (*missing_markers, *tokens)
