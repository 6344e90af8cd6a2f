"""An export goes through llama.cpp's own converter, and llama.cpp gives the trained answer and stops.

It needs `convert_hf_to_gguf.py` and `llama-completion` on the PATH, and the package sentencepiece.
"""

import io
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.cli import zeroloop
from support.harness import conversations, fork, save_tiny_model, write_rows
from support.runs import Job
from transformers import AutoTokenizer, LlamaTokenizer

CONVERTER = shutil.which("convert_hf_to_gguf.py")
PROGRAM = shutil.which("llama-completion")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CONVERTER or not PROGRAM, reason="needs llama.cpp on the PATH")]

ANSWERS = {"red": "<mark>one two", "blue": "<mark>three"}


def save_sentencepiece_base(folder):
    """Like Llama 2: it has a tokenizer.model, which the converter prefers to tokenizer.json, and no chat template."""
    sentencepiece = pytest.importorskip("sentencepiece")
    texts = [f"{message['role']} {message['content']}" for row in conversations(50) for message in row]
    model_file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model_file,
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        normalization_rule_name="identity",
        num_threads=1,
        minloglevel=2,
    )
    save_tiny_model(folder, vocab_size=300, hidden_size=64, bos_token_id=1, eos_token_id=2, initializer_range=0.2)
    for name in ("chat_template.jinja", "tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    (folder / "tokenizer.model").write_bytes(model_file.getvalue())
    LlamaTokenizer.from_pretrained(folder, add_bos_token=True).save_pretrained(folder)
    return folder


def convert(export, gguf_file):
    def run_converter(rank):
        sys.path.insert(0, str(Path(CONVERTER).resolve().parent))
        sys.argv = [CONVERTER, str(export), "--outfile", str(gguf_file), "--outtype", "f32"]
        runpy.run_path(CONVERTER, run_name="__main__")

    fork(run_converter).succeeded()


def test_llama_cpp_gives_the_trained_answer_and_stops(tmp_path):
    base = save_sentencepiece_base(tmp_path / "base")
    settings = {"max_steps": 60, "global_batch_size": 2, "learning_rate": 0.01, "logging_steps": 60}
    job = Job(tmp_path, base, chat_template="chatml", add_special_tokens="<mark>", **settings)
    rows = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in ANSWERS.items()]
    write_rows(tmp_path / "rows.jsonl", rows)
    job.run()
    zeroloop(tmp_path, "export", "out", "merged", "--merge").succeeded()
    convert(tmp_path / "merged", tmp_path / "model.gguf")

    for question, answer in ANSWERS.items():
        command = [PROGRAM, "--model", tmp_path / "model.gguf", "--jinja", "--single-turn", "--prompt", question]
        command += ["--temp", "0", "--predict", "30", "--special", "--no-display-prompt", "--threads", "1"]
        command += ["--override-kv", "tokenizer.ggml.add_space_prefix=bool:false"]  # see docs/serving.md
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stderr
        assert result.stdout.strip() == f"{answer}<|im_end|> [end of text]"
