"""Two NCCL ranks follow a plain PyTorch loop in fp32, on every stage.

With one GPU the ranks share it. NCCL allows that if each claims to be on another host, and they then meet over sockets
on the loopback interface. Collectives, streams and CUDA graphs are real either way.
"""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from support import images
from support.equivalence import fast_line
from support.families import QWEN3_5
from support.harness import conversations, flags, logged, save_tiny_model, write_ds_config, write_rows
from support.launch import LAYOUT_VARIABLES, Project, free_port
from support.reference import plain_loop
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from zeroloop.model.recurrent import keep_transformers_off_fla

SIZES = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "head_dim": 64,
    "initializer_range": 0.04,
    "num_hidden_layers": 5,
}
CHANGES = {
    # The kernels need heads of 128. With four layers, each slot is overwritten between a layer's two passes.
    "qwen3_5_text": QWEN3_5
    | {"num_hidden_layers": 4, "layer_types": 2 * QWEN3_5["layer_types"]}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    # Every token goes to every expert, or else rounding would change the routing.
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64},
}
ROWS = conversations(30)
STEPS = 8
BATCH = 6
RATE = 5e-4
SETTINGS = {
    "dataset": "rows.jsonl",
    "precision": "bf16",
    "max_steps": STEPS,
    "global_batch_size": BATCH,
    "learning_rate": RATE,
    "micro_batch_tokens": 300,
    "logging_steps": 1,
    "max_memory_gib": 4,
    "output_dir": "out",
}
# Relative to fp32. One rounding in bf16 is 0.004.
LOSS_TOLERANCE = 0.005
GRAD_NORM_TOLERANCE = 0.05
TIMEOUT_SECONDS = 600

# These runs are too short to get kernels and CUDA graphs otherwise. Compiling them doubles a case's time.
WARM_UP_ANYWAY = "import zeroloop.fast.setup; zeroloop.fast.setup.WORTH_A_WARM_UP = 0\n"
KILL_RANK_1_ONCE = """
def set_learning_rate(optimizer, step, run, original=set_learning_rate):
    import os, signal
    if step == 6 and run.dist.rank == 1 and not Path("killed").exists():
        Path("killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    original(optimizer, step, run)
"""
# Each asks the allocator for more than max_memory_gib, on rank 1 alone.
OUT_OF_MEMORY_IN_FIRST_BACKWARD = """
import itertools, torch
from zeroloop.fast.sharded_flats import ShardedFlats
def ordered_by_rank(*arguments, original=ShardedFlats.ordered_by_rank, calls=itertools.count(1)):
    if next(calls) == 3 and torch.distributed.get_rank() == 1:
        torch.empty(2**33, device="cuda")
    return original(*arguments)
ShardedFlats.ordered_by_rank = ordered_by_rank
"""
OUT_OF_MEMORY_IN_STEP_3 = """
import torch
def set_learning_rate(optimizer, step, run, original=train.set_learning_rate):
    if step == 3 and run.dist.rank == 1:
        torch.empty(2**33, device="cuda")
    original(optimizer, step, run)
train.set_learning_rate = set_learning_rate
"""


class Ranks:
    """Starts train.py as two nodes with one GPU each."""

    def __init__(self, environment):
        self.environment = {name: value for name, value in environment.items() if name not in LAYOUT_VARIABLES}
        listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True, check=True).stdout
        all_gpus = ",".join(str(index) for index in range(listing.count("GPU ")))
        self.gpus = environment.get("CUDA_VISIBLE_DEVICES", all_gpus).split(",")

    def variables_of(self, rank, port):
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        if len(self.gpus) > 1:
            return variables | {"CUDA_VISIBLE_DEVICES": self.gpus[rank]}
        return variables | {"NCCL_HOSTID": f"node{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}

    def train(self, folder, world_size=2, edit="", status=0, **settings):
        """Returns the ranks' output. `edit` is code that runs first in each rank."""
        port = free_port()
        code = f"import train\n{edit}\ntrain.main()"
        command = [sys.executable, "-c", code, *flags(**SETTINGS | settings)]
        with tempfile.TemporaryFile("a+") as log:
            processes = []
            for rank in range(world_size):
                variables = {"RANK": str(rank), "LOCAL_RANK": "0", "WORLD_SIZE": str(world_size)}
                environment = self.environment | self.variables_of(rank, port) | variables
                processes.append(subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log))
            try:
                statuses = [process.wait(TIMEOUT_SECONDS) for process in processes]
            finally:
                for process in processes:
                    process.kill()
            log.seek(0)
            output = log.read()
        assert statuses == [status] * world_size, output
        return output


def assert_follows(run_folder, expected):
    losses, grad_norms, _ = expected
    print(f"losses {logged(run_folder)}, expected {losses}")
    assert logged(run_folder) == pytest.approx(losses, rel=LOSS_TOLERANCE)
    assert logged(run_folder, "grad_norm") == pytest.approx(grad_norms, rel=GRAD_NORM_TOLERANCE)


def prepare_text_job(folder, tuning, kind="qwen2", **loading):
    """Returns its settings, and the plain loop's result."""
    model = save_tiny_model(folder / "model", kind, **SIZES | CHANGES.get(kind, {}))
    write_rows(folder / "rows.jsonl", ROWS)
    keep_transformers_off_fla(AutoModelForCausalLM.from_pretrained(model))  # the plain loop runs on the CPU
    expected = plain_loop(model, ROWS, STEPS, BATCH, RATE, lora={} if tuning == "lora" else None, **loading)
    return {"model_name_or_path": model, "finetuning_type": tuning}, expected


# A case prepares its folder, and returns the function that trains and checks. Only that may run on another thread,
# since preparing uses torch's global random state.


def one_layout(ranks, folder, tuning, stage, offload=False, kind="qwen2", fp16=False, four_bits=False, blocks=()):
    """`blocks` are kinds of fused blocks that must run. Without any, the model must have fused layers."""
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    settings, expected = prepare_text_job(folder, tuning, kind, **{"quantization_config": nf4} if four_bits else {})
    sections = {"fp16": {"enabled": True, "initial_scale_power": 8}} if fp16 else {}  # so that no step is skipped
    settings["deepspeed"] = write_ds_config(folder, stage, offload, **sections)
    settings["precision"] = "fp16" if fp16 else "bf16"
    settings["quantization_bit"] = 4 if four_bits else None

    def train_and_check():
        output = ranks.train(folder, edit=WARM_UP_ANYWAY, eval_dataset="rows.jsonl", eval_steps=4, **settings)
        for path in blocks or ("fused layers", "CUDA graphs"):
            assert path in fast_line(output), output
        assert "cannot be captured" not in output, output
        assert_follows(folder / "out", expected)

    return train_and_check


def images_on_one_rank_only(ranks, folder, kind, fast_path):
    model = images.tiny_model(folder, kind)
    rows = images.mixed_rows(folder)[:2]  # one has an image, and each rank gets one
    images.write_jsonl(folder / "rows.jsonl", rows)
    inputs = [images.own_inputs(model, kind, row, folder) for row in rows]
    expected = images.plain_loop(model, inputs, STEPS, 2, RATE, lora=False, tower=True, projector=True)
    settings = {
        "model_name_or_path": model,
        "finetuning_type": "full",
        "freeze_vision_tower": False,
        "freeze_multi_modal_projector": False,
        "image_max_pixels": images.MAX_PIXELS,
        "global_batch_size": 2,
        "deepspeed": write_ds_config(folder, 3),
    }

    def train_and_check():
        output = ranks.train(folder, **settings)
        assert fast_path in fast_line(output), output
        assert_follows(folder / "out", expected)

    return train_and_check


def resuming_in_another_layout(ranks, folder):
    settings, expected = prepare_text_job(folder, "full")

    def train_and_check():
        ranks.train(folder, deepspeed=write_ds_config(folder, 2), save_steps=4, output_dir="first", **settings)
        stage_3 = write_ds_config(folder, 3)
        output = ranks.train(folder, deepspeed=stage_3, resume_from_checkpoint="first/checkpoint-4", **settings)
        assert "saved in another layout" in output, output
        assert logged(folder / "out")[-4:] == pytest.approx(expected[0][-4:], rel=LOSS_TOLERANCE)

    return train_and_check


def backing_off_together(ranks, folder):
    settings, expected = prepare_text_job(folder, "full")
    settings |= {"deepspeed": write_ds_config(folder, 3), "micro_batch_tokens": "auto"}

    def train_and_check():
        output = ranks.train(folder, edit=WARM_UP_ANYWAY + OUT_OF_MEMORY_IN_FIRST_BACKWARD, **settings)
        assert "ran out of memory, so training takes up to" in output, output
        assert_follows(folder / "out", expected)

    return train_and_check


def one_message_when_a_rank_runs_out_of_memory(ranks, folder):
    settings, _ = prepare_text_job(folder, "lora")

    def train_and_check():
        stage_3 = write_ds_config(folder, 3)
        output = ranks.train(folder, edit=OUT_OF_MEMORY_IN_STEP_3, status=3, deepspeed=stage_3, **settings)
        assert output.count("error: Out of memory (Tried to allocate 32.00 GiB") == 2, output  # one on each node
        assert "frame #" not in output and "Traceback" not in output, output

    return train_and_check


def launch_sh_restarts_after_a_killed_rank(ranks, folder):
    settings, expected = prepare_text_job(folder, "lora")
    settings |= {"dataset": folder / "rows.jsonl", "deepspeed": write_ds_config(folder, 3), "save_steps": 2}
    projects = [Project(folder / f"node{rank}", real=True) for rank in range(2)]
    for project in projects:
        script = project.folder / "train.py"
        entry_point = 'if __name__ == "__main__":'
        script.write_text(script.read_text().replace(entry_point, KILL_RANK_1_ONCE + entry_point))
        # This process hides the GPU from itself, and its children must see it.
        own_variables = {name: project.environment[name] for name in ("PYTHON", "PATH", "PYTHON_TEST_MARK")}
        project.environment = ranks.environment | own_variables

    def train_and_check():
        port = free_port()
        try:
            commands = []
            for rank, project in enumerate(projects):
                variables = ranks.variables_of(rank, port) | {"NNODES": 2, "NODE_RANK": rank, "NPROC_PER_NODE": 1}
                commands.append(project.launch("start", *flags(**SETTINGS | settings), **variables))
            for command in commands:
                command.process.wait(TIMEOUT_SECONDS)
            outputs = [command.ends() for command in commands]
        finally:
            for project in projects:
                project.kill_everything()
        assert (projects[1].folder / "killed").exists()
        assert "Resuming from" in outputs[0], outputs[0]
        assert_follows(projects[0].folder / "out", expected)

    return train_and_check


CASES = {
    "launch_sh": launch_sh_restarts_after_a_killed_rank,
    "resume": resuming_in_another_layout,
    "zero1_lora": partial(one_layout, tuning="lora", stage=1),
    "zero2_full_offload": partial(one_layout, tuning="full", stage=2, offload=True),
    "zero3_full_fp16": partial(one_layout, tuning="full", stage=3, fp16=True),
    "zero3_lora_offload": partial(one_layout, tuning="lora", stage=3, offload=True),
    "zero3_four_bits": partial(one_layout, tuning="lora", stage=3, four_bits=True),
    "zero3_experts": partial(one_layout, tuning="full", stage=3, kind="mixtral", blocks=["norms", "linear layers"]),
    "zero3_adapted_experts": partial(one_layout, tuning="lora", stage=3, kind="qwen3_moe", blocks=["norms", "experts"]),
    "zero3_delta_net": partial(
        one_layout, tuning="lora", stage=3, offload=True, kind="qwen3_5_text", blocks=["MLPs", "delta nets"]
    ),
    "zero3_back_off": backing_off_together,
    "one_message": one_message_when_a_rank_runs_out_of_memory,
    "zero3_images": partial(images_on_one_rank_only, kind="qwen2_5_vl", fast_path="fused layers"),
    "zero3_images_by_block": partial(images_on_one_rank_only, kind="qwen3_vl", fast_path="linear layers"),
}


@pytest.fixture(scope="module")
def started(gpu_environment, tmp_path_factory, request):
    """started(name) is that case's future. Most of a case's time is start-up, so several run at once."""
    ranks = Ranks(gpu_environment)
    selected = [item.callspec.params["name"] for item in request.session.items if item.module is request.module]
    futures = {}
    free_mib = subprocess.run(
        ["nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader,nounits"], capture_output=True, text=True
    ).stdout.split()[0]
    cases_that_fit = int(free_mib) // 1024 // (2 * SETTINGS["max_memory_gib"]) if free_mib.isdigit() else 1
    with ThreadPoolExecutor(max(1, min(cases_that_fit, os.cpu_count() // 2 + 1))) as pool:

        def start(name):
            # Under xdist, other workers run the other cases.
            for case in [name] if "PYTEST_XDIST_WORKER" in os.environ else selected:
                if case not in futures:
                    futures[case] = pool.submit(CASES[case](ranks, tmp_path_factory.mktemp(case)))
            return futures[name]

        yield start


@pytest.mark.parametrize("name", CASES)
def test_two_ranks(started, name):
    started(name).result()
