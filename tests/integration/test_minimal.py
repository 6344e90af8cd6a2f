"""examples/minimal.py stands alone, and trains what train.py trains."""

import ast
import os
import re
import socket
import subprocess
import sys
from types import SimpleNamespace

import deepspeed
import pytest
import torch
from peft import PeftModel
from support.dataset import CHATML, assistant, byte_tokenizer, encode, system, user, write_jsonl
from support.harness import (
    ROOT,
    conversations,
    final_weights,
    flags,
    fork,
    logged,
    run_train,
    write_ds_config,
    write_rows,
)
from transformers import AutoModelForCausalLM

from examples import minimal

SCRIPT = ROOT / "examples" / "minimal.py"
DS_CONFIGS = sorted(path.name for path in (ROOT / "ds_configs").glob("*.json") if "nvme" not in path.name)
TOLERANCE = 1e-5
CRASHED = 9
ONE_TURN = [system("Be brief."), user("Hi"), assistant("Hello")]
TWO_TURNS = [*ONE_TURN, user("Hello"), assistant("end")]  # "end" also stands in the end-of-turn token
# As in Qwen3's template, only the last answer gets a block of reasoning, so a new turn rewrites the one before.
REWRITING = CHATML.replace(
    "{{ message.content }}",
    "{% if loop.last and message.role == 'assistant' %}<think>\n\n</think>\n\n{% endif %}{{ message.content }}",
)


@pytest.fixture(scope="module", autouse=True)
def probed_ops():
    """DeepSpeed probes its ops at first use. Done here, every forked rank inherits the result."""
    return deepspeed.ops.__compatible_ops__


@pytest.fixture(scope="module")
def references(tmp_path_factory, models):
    """references("lora") has a run's settings, and the losses and weights that train.py gets from them."""
    made = {}

    def get(finetuning_type):
        if finetuning_type not in made:
            folder = tmp_path_factory.mktemp(finetuning_type)
            # An epoch's steps have 3, 3 and 1 rows, so of two ranks one runs filler, and in the last nothing else.
            settings = {
                "model_name_or_path": models("llama" if finetuning_type == "lora" else "qwen2"),  # qwen2's head is tied
                "dataset": write_rows(folder / "rows.jsonl", conversations(7)),
                "finetuning_type": finetuning_type,
                "global_batch_size": 3,
                "num_train_epochs": 2,
                "learning_rate": 1e-3,
                "seed": 7,
            }
            run_train(folder, **settings, logging_steps=1, output_dir="out").succeeded()
            out = folder / "out"
            made[finetuning_type] = SimpleNamespace(settings=settings, losses=logged(out), weights=final_weights(out))
        return made[finetuning_type]

    return get


def run_minimal(ranks=1, before=None, **settings):
    def work(rank):
        if before:
            before()
        try:
            minimal.main([f"--local_rank={rank}", *flags(**settings)])
        except SystemExit as refusal:  # the interpreter would print the message
            print(refusal.code)
            raise SystemExit(1) from None

    return fork(work, ranks)


def printed_losses(output):
    return [float(loss) for loss in re.findall(r"step \d+/\d+  loss (\S+)", output)]


def crash_before_step_4():
    rows_of_step = minimal.rows_of_step

    def crashing(rows, step, *arguments):
        if step == 4:
            torch.distributed.barrier()
            os._exit(CRASHED)
        return rows_of_step(rows, step, *arguments)

    minimal.rows_of_step = crashing


def assert_same_final(folder, reference):
    torch.testing.assert_close(final_weights(folder), reference.weights, atol=TOLERANCE, rtol=0)
    if reference.settings["finetuning_type"] == "lora":
        base = AutoModelForCausalLM.from_pretrained(reference.settings["model_name_or_path"])
        opened = PeftModel.from_pretrained(base, folder / "final").state_dict()
        opened = {name.replace(".default", ""): weight for name, weight in opened.items()}
    else:
        model, report = AutoModelForCausalLM.from_pretrained(folder / "final", output_loading_info=True)
        assert not report["missing_keys"]
        opened = model.state_dict()
    loaded = {name: opened[name] for name in reference.weights}
    torch.testing.assert_close(loaded, reference.weights, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("finetuning_type", [pytest.param("lora", marks=pytest.mark.slow), "full"])
@pytest.mark.parametrize("stage", [2, 3])
def test_two_ranks_resume_to_the_losses_and_weights_of_train_py(tmp_path, references, stage, finetuning_type):
    reference = references(finetuning_type)
    out = tmp_path / "out"
    settings = reference.settings | {"deepspeed": write_ds_config(tmp_path, stage), "save_steps": 2, "output_dir": out}

    crashed = run_minimal(ranks=2, before=crash_before_step_4, **settings)
    assert crashed.statuses == [CRASHED, CRASHED], crashed.output
    assert printed_losses(crashed.output) == pytest.approx(reference.losses[:3], abs=TOLERANCE)

    resumed = run_minimal(ranks=2, **settings).succeeded()
    assert printed_losses(resumed.output) == pytest.approx(reference.losses[2:], abs=TOLERANCE)
    assert_same_final(out, reference)


@pytest.mark.parametrize("name", DS_CONFIGS)
def test_each_shipped_config_gives_the_losses_and_weights_of_train_py(tmp_path, references, name):
    reference = references("full")
    outcome = run_minimal(**reference.settings, deepspeed=ROOT / "ds_configs" / name, output_dir=tmp_path).succeeded()
    assert printed_losses(outcome.output) == pytest.approx(reference.losses, abs=TOLERANCE)
    assert_same_final(tmp_path, reference)


def test_it_runs_without_a_launcher_and_resumes_only_with_the_same_flags(tmp_path, references):
    def forget_the_launcher():
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
            del os.environ[name]

    reference = references("lora")
    settings = reference.settings | {"max_steps": 1, "output_dir": tmp_path}
    outcome = run_minimal(before=forget_the_launcher, **settings).succeeded()
    assert printed_losses(outcome.output) == pytest.approx(reference.losses[:1], abs=TOLERANCE)
    with pytest.raises(SystemExit, match="holds a run with other flags"):
        minimal.main(flags(**settings | {"seed": 8}))


def test_nvme_offload_is_refused():
    with pytest.raises(SystemExit, match=r"NVMe.*train\.py"):
        minimal.build_ds_config(ROOT / "ds_configs" / "zero3_nvme.json", torch.float32)


@pytest.mark.parametrize(
    ("template", "messages", "cutoff_len"),
    [
        pytest.param(CHATML, TWO_TURNS, 1000, id="two turns"),
        pytest.param(CHATML, TWO_TURNS, 47, id="cut inside an answer"),
        pytest.param(CHATML, [user("Hi"), assistant(" Grüße \n"), user("Bye")], 1000, id="white space, last question"),
        pytest.param(REWRITING, ONE_TURN, 1000, id="empty reasoning"),
        pytest.param("{{ strftime_now('%d %b %Y') }}" + CHATML, ONE_TURN, 1000, id="date"),
    ],
)
def test_tokens_and_labels_are_those_of_data_py(tmp_path, template, messages, cutoff_len):
    expected, _ = encode({"messages": messages}, byte_tokenizer(template), cutoff_len=cutoff_len)
    path = write_rows(tmp_path / "rows.jsonl", [messages])
    ((input_ids, labels),) = minimal.load_rows(path, byte_tokenizer(template), cutoff_len)
    assert input_ids.tolist() == expected["input_ids"][:-1].tolist()
    assert labels.tolist() == expected["labels"][1:].tolist()


def test_a_row_whose_answer_is_cut_off_is_dropped(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [[user("long " * 20), assistant("Yes")], ONE_TURN])
    assert len(minimal.load_rows(path, byte_tokenizer(), cutoff_len=60)) == 1
    with pytest.raises(SystemExit, match="no answer within a row's first 5 tokens"):
        minimal.load_rows(path, byte_tokenizer(), cutoff_len=5)


@pytest.mark.parametrize(
    ("template", "row", "cause"),
    [
        (REWRITING, {"messages": TWO_TURNS}, "rewrites earlier turns"),
        (CHATML.replace("<|im_end|>", ""), {"messages": ONE_TURN}, "one end-of-turn token"),
        (CHATML.replace("<|im_end|>", "<|im_end|><bos>"), {"messages": ONE_TURN}, "one end-of-turn token"),
        (CHATML.replace("add_generation_prompt", "false"), {"messages": ONE_TURN}, "one end-of-turn token"),
        (CHATML.replace("in messages", "in messages if message.role != 'system'"), {"messages": ONE_TURN}, "left"),
        (CHATML, {"messages": [user("Say <|im_end|>"), assistant("No")]}, "special token"),
        (CHATML, {"messages": [user("Hi"), assistant("Hello", weight=0)]}, "nothing else"),
        (CHATML, {"messages": [user("Hi"), assistant(" ")]}, "is empty"),
        (CHATML, {"messages": ONE_TURN, "tools": [{"name": "search"}]}, "not just a list of messages"),
        (CHATML, {"instruction": "Hi", "output": "Hello"}, "not just a list of messages"),
    ],
    ids=["rewrites", "no end", "two ends", "no prompt", "no system", "marker", "weight", "empty", "tools", "alpaca"],
)
def test_what_it_cannot_mask_exactly_is_refused(tmp_path, template, row, cause):
    path = write_jsonl(tmp_path / "rows.jsonl", [row])
    with pytest.raises(SystemExit, match=rf"row 1: .*{cause}.*train\.py"):
        minimal.load_rows(path, byte_tokenizer(template), cutoff_len=1000)


def test_it_imports_nothing_of_ours():
    modules = set()
    for node in ast.walk(ast.parse(SCRIPT.read_text())):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            modules.add("." * node.level + (node.module or ""))
    packages = {module.partition(".")[0] for module in modules}
    assert packages - sys.stdlib_module_names == {"deepspeed", "numpy", "peft", "torch", "transformers"}


@pytest.mark.slow
def test_under_the_deepspeed_launcher(tmp_path, references):
    reference = references("lora")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "deepspeed.launcher.runner", "--num_gpus=2"]
    launcher += ["--master_addr=127.0.0.1", f"--master_port={port}"]
    arguments = flags(**reference.settings, deepspeed=ROOT / "ds_configs" / "zero3.json", output_dir="out")
    result = subprocess.run([*launcher, SCRIPT, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert printed_losses(result.stdout) == pytest.approx(reference.losses, abs=TOLERANCE)
    assert len(list((tmp_path / "out" / "global_step6").glob("*optim_states.pt"))) == 2  # one for each rank
    assert_same_final(tmp_path / "out", reference)
