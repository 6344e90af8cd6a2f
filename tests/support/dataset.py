"""What the data tests share: a tokenizer that needs no download, and short ways to tokenize rows."""

import itertools
import json
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import data
from zeroloop.config import Settings
from zeroloop.dataset.chat.tokenizer import ChatTokenizer
from zeroloop.dataset.record import Record

SHARED = Path(__file__).parents[3] / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the sample datasets are not beside the checkout")

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_tokenizer(template=CHATML, special=("<|im_start|>", "<|im_end|>"), ordinary=(), eos="<|im_end|>"):
    """One token per byte, so that a test can check a mask character by character.

    `special` and `ordinary` are the added tokens that are, and are not, flagged as special.
    """
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(special))
    backend.add_tokens([AddedToken(token, normalized=False) for token in ordinary])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token=eos, pad_token=eos, chat_template=template
    )


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def system(content):
    return {"role": "system", "content": content}


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def settings_for(folder, *names, kind=Settings, **overrides):
    """Settings of class `kind` that train on the datasets `names`, with their token cache in `folder`."""
    defaults = {"cutoff_len": 100_000, "token_cache_dir": str(folder / ".cache")}
    return kind(dataset=tuple(map(str, names)), **(defaults | overrides))


def load(folder, *names, tokenizer=None, **overrides):
    """Returns (train dataset, eval dataset or None)."""
    return data.load(settings_for(folder, *names, **overrides), tokenizer or byte_tokenizer())


def encode(row, tokenizer, **overrides):
    """Returns the row's only sequence, and the remarks that the dataset report would count it under."""
    settings = Settings(**overrides)
    record = Record(row)
    (sequence,) = data.encode(record, ChatTokenizer(tokenizer, settings), settings)
    return sequence, record.notes


def trained_texts(sequence, tokenizer):
    """The text of each run of trained tokens."""
    runs = itertools.groupby(sequence["labels"].tolist(), key=lambda label: label != -100)
    return [tokenizer.decode(list(labels)) for is_trained, labels in runs if is_trained]


def texts(dataset, tokenizer=None):
    """Each row's first sequence, as `marked` writes it."""
    tokenizer = tokenizer or byte_tokenizer()
    return [marked(dataset[index][0], tokenizer) for index in range(len(dataset))]


def marked(sequence, tokenizer):
    """The decoded sequence, with its trained tokens between ⟦ and ⟧."""
    is_target = sequence["input_ids"] == sequence["labels"]
    tokens = zip(is_target.tolist(), sequence["input_ids"].tolist(), strict=True)
    pieces = []
    for is_trained, run in itertools.groupby(tokens, key=lambda token: token[0]):
        text = tokenizer.decode([token_id for _, token_id in run])
        pieces.append(f"⟦{text}⟧" if is_trained else text)
    return "".join(pieces)


def chat(*turns, system_prompt=""):
    """What `marked` should give in ChatML for these questions and answers, which alternate."""
    text = f"<|im_start|>system\n{system_prompt}<|im_end|>\n" if system_prompt else ""
    for question, answer in zip(turns[::2], turns[1::2], strict=True):
        text += f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n⟦{answer}<|im_end|>⟧\n"
    return text
