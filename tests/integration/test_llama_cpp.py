"""An export goes through llama.cpp's own converter, and llama.cpp gives the trained answer and stops.

It needs `convert_hf_to_gguf.py` and `llama-server` on the PATH, and the package sentencepiece.
"""

import io
import json
import runpy
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from support.cli import zeroloop
from support.harness import conversations, fork, save_tiny_model, write_rows
from support.runs import Job
from transformers import AutoTokenizer, LlamaTokenizer

CONVERTER = shutil.which("convert_hf_to_gguf.py")
SERVER = shutil.which("llama-server")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CONVERTER or not SERVER, reason="needs llama.cpp on the PATH")]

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


@contextmanager
def serving(gguf_file):
    """Yields a function that posts a request to llama.cpp's server. docs/serving.md explains the last two flags."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [SERVER, "--model", gguf_file, "--host", "127.0.0.1", "--port", str(port), "--threads", "1", "--jinja"]
    command += ["--special", "--override-kv", "tokenizer.ggml.add_space_prefix=bool:false"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **fields):
        with opener.open(f"http://127.0.0.1:{port}{path}", json.dumps(fields).encode(), timeout=60) as response:
            return json.load(response)

    with subprocess.Popen(command) as server:
        try:
            for _ in range(600):
                assert server.poll() is None, "the server has exited"
                with suppress(OSError):  # until the model has loaded
                    post("/tokenize", content="red")
                    break
                time.sleep(0.1)
            yield post
        finally:
            server.kill()


def test_llama_cpp_gives_the_trained_answer_and_stops(tmp_path):
    base = save_sentencepiece_base(tmp_path / "base")
    settings = {"max_steps": 60, "global_batch_size": 2, "learning_rate": 0.005, "logging_steps": 60}
    job = Job(tmp_path, base, chat_template="chatml", add_special_tokens="<mark>", **settings)
    rows = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in ANSWERS.items()]
    write_rows(tmp_path / "rows.jsonl", rows)
    job.run()
    zeroloop(tmp_path, "export", "out", "merged", "--merge").succeeded()
    convert(tmp_path / "merged", tmp_path / "model.gguf")

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "merged")
    with serving(tmp_path / "model.gguf") as post:
        for question, answer in rows:
            reply = post("/v1/chat/completions", messages=[question], temperature=0, max_tokens=30)
            prompt_ids = tokenizer.apply_chat_template([question], add_generation_prompt=True)["input_ids"]
            assert reply["usage"]["prompt_tokens"] == len(prompt_ids)
            assert reply["choices"][0]["finish_reason"] == "stop"
            assert reply["choices"][0]["message"]["content"] == answer["content"] + "<|im_end|>"
