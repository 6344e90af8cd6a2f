"""What the data tests share: a tokenizer that needs no download, and short ways to prepare rows."""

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
    """A token per byte, so that a test can read a mask to the character."""
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(special))
    backend.add_tokens([AddedToken(token, normalized=False) for token in ordinary])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token=eos, pad_token=eos, chat_template=template
    )


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def system(content):
    return {"role": "system", "content": content}


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def settings_for(folder, *names, kind=Settings, **values):
    defaults = {"cutoff_len": 100_000, "token_cache_dir": str(folder / ".cache")}
    return kind(dataset=tuple(map(str, names)), **(defaults | values))


def load(folder, *names, tokenizer=None, **values):
    return data.load(settings_for(folder, *names, **values), tokenizer or byte_tokenizer())


def encode(row, tokenizer, **values):
    """One row's only sequence, and the remarks that the report would count it under."""
    settings, record = Settings(**values), Record(row)
    (sequence,) = data.encode(record, ChatTokenizer(tokenizer, settings), settings)
    return sequence, record.notes


def trained_texts(sequence, tokenizer):
    runs = itertools.groupby(sequence["labels"].tolist(), lambda label: label != -100)
    return [tokenizer.decode(list(run)) for trained, run in runs if trained]


def texts(rows, tokenizer=None):
    """Each row as a string, with its trained parts in ⟦ ⟧."""
    tokenizer = tokenizer or byte_tokenizer()
    return [marked(rows[index][0], tokenizer) for index in range(len(rows))]


def marked(sequence, tokenizer):
    pairs = zip(sequence["input_ids"].tolist(), sequence["labels"].tolist(), strict=True)
    runs = itertools.groupby(pairs, lambda pair: pair[0] == pair[1])
    return "".join(("⟦{}⟧" if on else "{}").format(tokenizer.decode([pair[0] for pair in run])) for on, run in runs)


def chat(*turns, opening=""):
    """ChatML written out, for questions and answers in turn."""
    text = f"<|im_start|>system\n{opening}<|im_end|>\n" if opening else ""
    for question, answer in zip(turns[::2], turns[1::2], strict=True):
        text += f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n⟦{answer}<|im_end|>⟧\n"
    return text
