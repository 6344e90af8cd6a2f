"""Tiny models, rows of uneven length, and the real train.py on forked ranks."""

import gc
import json
import os
import random
import signal
import socket
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import bitsandbytes  # noqa: F401  (PEFT imports it late, which would cost each forked rank seconds)
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import train
from zeroloop.model.recurrent import keep_transformers_off_fla

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES = {
    "vocab_size": 264,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": 257,
}
# Each has what sets its kind apart turned on: windows shorter than the rows, caps, scales, tied heads, routers.
KINDS = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True, "use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    "qwen3": {"head_dim": 16},
    "gemma3_text": {
        "head_dim": 16,
        "sliding_window": 24,
        "layer_types": ["sliding_attention", "full_attention"],
        "final_logit_softcapping": 2.0,
    },
    "mistral": {"sliding_window": 24},
    "phi3": {"sliding_window": 24},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "mixtral": {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.1},
}


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template=TEMPLATE)


def save_tiny_model(folder, kind="llama", **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | KINDS.get(kind, {}) | changes))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms start at one and biases at zero, which would hide a mistake in either
                parameter += 0.1 * torch.randn_like(parameter)
    keep_transformers_off_fla(model)  # the references run on the CPU, where Transformers 5.20 would call fla-core
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def conversations(count, seed=0):
    """Of very uneven length, every third with two turns."""
    draw = random.Random(seed)

    def turn(role):
        words = draw.choices(["red", "green", "blue", "one", "two", "three"], k=draw.choice([1, 1, 2, 5, 20]))
        return {"role": role, "content": " ".join(words)}

    return [[turn(role) for role in ["user", "assistant"] * (2 if row % 3 == 2 else 1)] for row in range(count)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in rows))
    return path


def write_ds_config(folder, stage, offload=False, **sections):
    zero = {"stage": stage}
    if stage == 3:  # a tiny model would otherwise stay gathered, and hide mistakes
        names = ("param_persistence_threshold", "max_reuse_distance", "max_live_parameters", "prefetch_bucket_size")
        zero |= {f"stage3_{name}": 0 for name in names}
    if offload:
        zero |= {name: {"device": "cpu"} for name in ["offload_optimizer"] + ["offload_param"] * (stage == 3)}
    path = folder / f"zero{stage}{'-offload' * offload}.json"
    path.write_text(json.dumps({"zero_optimization": zero | {"reduce_bucket_size": 4096}, **sections}))
    return path


def flags(**settings):
    return [word for name, value in settings.items() if value is not None for word in (f"--{name}", str(value))]


@dataclass
class Outcome:
    statuses: list  # each rank's exit status, or minus the signal that ended it
    output: str

    def succeeded(self):
        assert set(self.statuses) == {0}, self.output
        return self


def fork(work, ranks=1, timeout=180):
    """Call work(rank) in forked processes, which takes a second where a real launcher takes twenty."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    with tempfile.TemporaryFile("a+") as log:
        pids = []
        for rank in range(ranks):
            if pid := os.fork():
                pids.append(pid)
                continue
            status = 1
            gc.freeze()  # a collection would copy every page of the parent
            try:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
                sys.stdout, sys.stderr = (open(number, "w", buffering=1, closefd=False) for number in (1, 2))  # noqa: SIM115
                os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(ranks))
                os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
                work(rank)
                status = 0
            except SystemExit as stop:
                status = stop.code or 0
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stdout.flush()
                os._exit(status)
        statuses, deadline = {}, time.monotonic() + timeout
        while len(statuses) < ranks:
            for pid in set(pids) - set(statuses):
                if time.monotonic() > deadline:
                    os.kill(pid, signal.SIGKILL)
                if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                    statuses[pid] = os.waitstatus_to_exitcode(ended[1])
                    if statuses[pid]:  # its peers may be waiting for it
                        deadline = min(deadline, time.monotonic() + 20)
            time.sleep(0.01)
        log.seek(0)
        return Outcome([statuses[pid] for pid in pids], log.read())


def run_train(folder, ranks=1, before=None, arguments=(), **settings):
    """train.py with `folder` as its working folder. `before(rank)` runs first in each rank, to patch or to edit."""

    def work(rank):
        os.chdir(folder)
        if before:
            before(rank)
        train.main([*map(str, arguments), *flags(**settings)])

    return fork(work, ranks)


def logged(run_folder, field="loss"):
    lines = map(json.loads, (run_folder / "trainer_log.jsonl").read_text().splitlines())
    return [line[field] for line in lines if field in line]


def final_weights(run_folder):
    files = sorted((run_folder / "final").glob("*.safetensors"))
    assert files
    return {name: tensor for file in files for name, tensor in load_file(file).items()}
