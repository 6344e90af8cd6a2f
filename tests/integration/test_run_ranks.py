"""The log, stopping, and how ranks end together."""

import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch
from deepspeed.accelerator import get_accelerator
from support.harness import ROOT, byte_tokenizer, conversations, flags, logged, write_rows
from support.reference import encode
from support.runs import BATCH, ROWS, Job, at_step, die, patch, stop_at, the_error

import model_setup
import train
from data import rows_of_step
from zeroloop.config import UserError
from zeroloop.distributed import context
from zeroloop.metrics import throughput
from zeroloop.run.training_run import TrainingRun

slow = pytest.mark.slow


@pytest.fixture
def job(tmp_path, models):
    return Job(tmp_path, models())


def raising(error):
    def fail(*_):
        raise error

    return fail


def status_in_working_folder(_):
    os.environ["ZEROLOOP_STATUS"] = "told.json"


def told(place):
    return json.loads((place / "told.json").read_text())


def test_a_line_holds_sums_over_ranks_and_means_over_steps(job):
    class Clock:
        """A step takes a second; an evaluation and a save take a hundred."""

        now = 0.0

        @classmethod
        def monotonic(cls):
            return cls.now

    def after(seconds):
        def call(original, *arguments, **options):
            Clock.now += seconds
            return original(*arguments, **options)

        return call

    def with_metric(original, run, step, loss, engine, batches):
        run.metrics.throughput.peak_flops = 1e3
        throughput.count_flops = lambda shape, lengths, targets: sum(lengths)
        original(run, step, loss, engine, batches, steps=torch.tensor(float(step)), rank=run.dist.rank)

    hooks = [
        lambda _: setattr(throughput, "time", Clock),
        patch(TrainingRun, "log", with_metric),
        patch(TrainingRun, "log", after(1)),
    ]
    hooks += [patch(train, "evaluate", after(100)), patch(torch, "save", after(100))]
    held_out = write_rows(job.folder / "held.jsonl", conversations(2, seed=1))
    job.run(*hooks, ranks=3, logging_steps=3, eval_steps=5, save_steps=2, eval_dataset=held_out)

    lines = [json.loads(line) for line in (job.out / "trainer_log.jsonl").read_text().splitlines()]
    assert [(line["current_steps"], "eval_loss" in line) for line in lines] == [
        (3, False), (5, True), (6, False), (8, False), (8, True),
    ]  # fmt: skip
    lengths = [encode(byte_tokenizer(), messages)[0].numel() for messages in ROWS]
    tokens = [sum(lengths[row] for row in rows_of_step(step, len(ROWS), BATCH, 42)) for step in range(1, 9)]
    speeds = [sum(tokens[:3]) / 3, sum(tokens[3:6]) / 3, sum(tokens[6:]) / 2]
    assert logged(job.out, "tokens_per_second") == pytest.approx(speeds, abs=0.06)
    assert logged(job.out, "mfu") == pytest.approx([speed / 3e3 for speed in speeds], abs=1e-4)
    assert logged(job.out, "steps") == [3 * 2, 3 * 5, 3 * 7.5] and logged(job.out, "rank") == [0 + 1 + 2] * 3
    assert logged(job.out, "percentage") == [37.5, 75, 100] and logged(job.out, "epoch") == [1, 2, 2.6667]
    assert logged(job.out, "remaining_time") == ["0:00:05", "0:00:02", "0:00:00"]
    assert lines[0].keys() >= {"total_steps", "loss", "lr", "elapsed_time", "grad_norm", "peak_memory_gib"}


def test_by_epoch(job):
    settings = {"max_steps": None, "num_train_epochs": 2.1, "eval_strategy": "epoch", "save_strategy": "epoch"}
    output = job.run(val_size=1, per_device_train_batch_size=3, **settings)
    assert "A step takes global_batch_size, 4 rows" in output
    assert logged(job.out, "current_steps") == [1, 2, 3, 3, 4, 5, 6, 6, 7, 7]
    assert job.checkpoints() == [3, 6, 7]


@pytest.mark.parametrize(("setting", "final"), [({"save_nothing": True}, False), ({"save_strategy": "no"}, True)])
def test_saving_less(job, setting, final):
    job.run(save_steps=1, max_steps=2, global_batch_size=None, **setting)
    assert job.checkpoints() == [] and (job.out / "final").exists() == final
    assert job.read("status.json")["state"] == "finished"
    assert job.read("run.json")["settings"]["global_batch_size"] == 16


def test_a_stop_file_on_any_node(job):
    hooks = (
        job.on_nodes("a", "b"),
        status_in_working_folder,
        at_step(3, lambda run: (run.folder.path / "stop").touch(), [1]),
    )
    job.run(*hooks, ranks=2)
    statuses = [told(job.folder / node) for node in "ab"]
    for node, status in zip("ab", statuses, strict=True):
        assert status == json.loads((job.folder / node / "out/status.json").read_text())
        assert (status["state"], status["step"], status["last_checkpoint"]) == ("stopped", 3, "checkpoint-3")
        assert status["loss"] == logged(job.folder / node / "out")[-1]
        assert status["output_dir"] == str(job.folder / node / "out") and None not in status.values()
        assert [each["pids"] for each in status["nodes"]] == [each["pids"] for each in statuses]
    assert not (job.folder / "b/out/stop").exists()


def test_the_status_is_written_while_it_runs(job):
    def wait_for_it(run):
        while job.read("status.json")["step"] != 2:
            time.sleep(0.05)
        signal.raise_signal(signal.SIGINT)
        print("seen:", job.read("status.json")["state"], job.read("status.json")["phase"])

    assert "seen: running training" in job.run(at_step(3, wait_for_it))
    assert job.checkpoints() == [3]


def test_a_stop_at_the_last_step_finishes(job):
    job.run(stop_at(2), max_steps=2)
    assert job.read("status.json")["state"] == "finished"


def test_a_signal_before_the_first_step_ends_all_at_once(job):
    def slow_start(original, *arguments):
        if torch.distributed.get_rank() == 1:
            signal.raise_signal(signal.SIGTERM)
        time.sleep(600)

    assert "Stopped before the first step" in job.run(patch(model_setup, "build_model", slow_start), ranks=2)
    assert job.read("status.json")["state"] == "stopped"


def test_a_forked_worker_can_be_ended(job):
    def fork_a_worker(run):
        worker = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=[signal.SIGTERM])
        worker.start()
        worker.join()
        print("worker ended with", worker.exitcode)

    assert "worker ended with -15" in job.run(at_step(1, fork_a_worker), max_steps=1)


@pytest.mark.parametrize("mistake", [{"learning_rte": 1}, {"dataset": "absent.jsonl"}, {"lora_target": "absent"}])
def test_a_mistake_on_every_rank_is_told_once(job, mistake):
    error = job.refused(status_in_working_folder, ranks=2, **mistake)
    assert told(job.folder)["state"] == "refused" and told(job.folder)["message"] in error
    if "learning_rte" not in mistake:
        assert job.read("status.json") == told(job.folder)


@pytest.mark.parametrize("missing", ["recipe.yaml", "rows.jsonl"])
@pytest.mark.parametrize(("has", "lacks"), [(0, 1), pytest.param(1, 0, marks=slow)])
def test_a_file_that_one_node_lacks(job, missing, has, lacks):
    for node in "ab":
        (job.folder / node).mkdir()
        (job.folder / node / "recipe.yaml").write_text("seed: 1")
        write_rows(job.folder / node / "rows.jsonl", ROWS)
    (job.folder / "ab"[lacks] / missing).unlink()
    hooks = job.on_nodes("a", "b"), status_in_working_folder
    the_error(job.start(*hooks, ranks=2, arguments=["recipe.yaml"], dataset="rows.jsonl"), messages=2)
    status = told(job.folder / "ab"[has])
    assert status["state"] == "refused" and f"On node {lacks} " in status["message"] and missing in status["message"]


def test_nodes_whose_data_differ(job):
    for seed, node in enumerate("ab"):
        (job.folder / node).mkdir()
        write_rows(job.folder / node / "rows.jsonl", conversations(10, seed))
    error = the_error(job.start(job.on_nodes("a", "b"), ranks=2, dataset="rows.jsonl"), messages=2)
    assert "in the training rows' tokens." in error


def test_a_mistake_on_one_rank_while_the_other_waits_in_a_collective(job, monkeypatch):
    monkeypatch.setattr(context, "ABORT_AFTER_SECONDS", 0.1)

    def build(*_):
        if torch.distributed.get_rank() == 1:
            raise UserError("Only here.")
        torch.distributed.barrier()

    assert job.refused(patch(model_setup, "build_model", build), ranks=2) == "error: Only here.\n"


def test_out_of_memory_on_one_rank(job):
    error = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has a total capacity of")
    message = the_error(job.start(patch(train, "summed_loss", raising(error), ranks=[1]), ranks=2), status=3)
    assert "(Tried to allocate 2.00 GiB)" in message and "micro_batch_tokens, not by the per-device" in message
    assert job.read("status.json")["state"] == "out of memory"


def test_a_crash_is_no_refusal(job):
    outcome = job.start(at_step(2, raising(KeyError("a bug"))))
    assert outcome.statuses == [1] and "Traceback" in outcome.output
    assert (job.read("status.json")["state"], job.read("status.json")["message"]) == ("running", "KeyError: 'a bug'")


@slow
def test_the_signal_that_follows_a_crash_is_no_stop(job):
    def crash_or_be_signalled(*_):
        return die() if torch.distributed.get_rank() == 1 else signal.raise_signal(signal.SIGTERM)

    assert job.start(patch(train, "plan_micro_batches", crash_or_be_signalled), ranks=2).statuses == [1, -9]
    assert job.read("status.json")["state"] == "running"


def test_if_the_rank_that_hosts_the_store_is_killed_the_other_prints_one_message(job, monkeypatch):
    for name in ("TORCH_CPP_LOG_LEVEL", "TORCH_DISTRIBUTED_DEBUG", "NCCL_DEBUG"):
        monkeypatch.delenv(name, raising=False)
    outcome = job.start(at_step(1, die, ranks=[0]), ranks=2)
    assert outcome.statuses == [-9, 1]
    assert outcome.output.count("error: Another rank has died") == 1
    assert "frame #" not in outcome.output


def test_fp16_that_overflows_at_every_scale(job):
    def overflow(_):
        get_accelerator().is_fp16_supported = lambda: True
        train.summed_loss = lambda output, batch: output.log_probs.sum() * torch.inf

    assert "lowest loss scale" in job.refused(overflow, precision="fp16", max_steps=60, max_skipped_steps=60)


def test_more_ranks_than_gpus(job):
    def one_gpu(_):
        get_accelerator().device_name, torch.cuda.device_count = lambda: "cuda", lambda: 1
        torch.cuda.get_device_capability = lambda _: (9, 0)

    assert "more ranks than GPUs" in job.refused(one_gpu, ranks=2)


def test_a_busy_port(job):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        variables = {"WORLD_SIZE": "2", "MASTER_PORT": str(busy.getsockname()[1])}
        assert "is in use" in job.refused(lambda _: os.environ.update(variables))


def test_plain_python_opens_no_port_for_the_rendezvous_and_builds_no_op(job):
    def plain(_):
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
            del os.environ[name]
        sys.modules["mpi4py"] = None
        get_accelerator().create_op_builder = die

    def listening(run):
        print("listens on", {each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"})

    assert "listens on {'127.0.0.1'}" in job.run(plain, at_step(1, listening), max_steps=1)


@slow
@pytest.mark.parametrize("launcher", ["deepspeed.launcher.runner", "torch.distributed.run"])
def test_real_launchers(job, launcher):
    def launch(**changes):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        count = "--num_gpus=2" if "deepspeed" in launcher else "--nproc_per_node=2"
        command = [sys.executable, "-m", launcher, count, f"--master_port={port}", "--master_addr=127.0.0.1"]
        command += [ROOT / "train.py", *flags(**job.settings | changes)]
        return subprocess.run(command, cwd=job.folder, capture_output=True, text=True, timeout=300)

    refused = launch(learning_rte=1)
    assert refused.stderr.count("error: Unknown setting") == 1
    assert refused.returncode == (2 if "deepspeed" in launcher else 1)  # torchrun has one status for every failure
    assert launch().returncode == 0 and job.read("status.json")["state"] == "finished"
