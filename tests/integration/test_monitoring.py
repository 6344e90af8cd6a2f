"""TensorBoard, Weights & Biases, the plot, the profiler, and the line that says where the time goes."""

import json
import os
import re
import shutil
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from support.harness import flags, logged, write_ds_config
from support.launch import Project
from support.runs import Job, assert_identical, at_step, die, patch, stop_at

import data
from zeroloop.config import Settings
from zeroloop.distributed.context import DistContext
from zeroloop.metrics import monitors, phases
from zeroloop.metrics.speed_report import SpeedReport
from zeroloop.metrics.throughput import Work


def curve(place, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [(event.step, event.value) for event in EventAccumulator(str(place)).Reload().Scalars(tag)]


def test_tensorboard_shows_each_step_once_after_a_crash(tmp_path, models):
    pytest.importorskip("tensorboard")
    board = {"enabled": True, "output_path": "boards", "job_name": "mine"}
    config = write_ds_config(tmp_path, 2, tensorboard=board)
    job = Job(tmp_path, models(), deepspeed=config, save_steps=3, val_size=2, eval_steps=4)
    job.start(at_step(6, lambda run: (run.metrics.monitors.tensorboard.flush(), die())))
    place = tmp_path / "boards" / "mine"
    assert [step for step, _ in curve(place, "train/loss")] == [1, 2, 3, 4, 5]
    time.sleep(1)  # event files are ordered by the second in their names
    job.run()
    for tag, field, steps in [("train/loss", "loss", range(1, 9)), ("eval/loss", "eval_loss", [4, 8])]:
        assert curve(place, tag) == list(zip(steps, map(pytest.approx, logged(job.out, field)), strict=True))


@pytest.mark.slow
def test_wandb_continues_one_run_offline(tmp_path, models):
    wandb = pytest.importorskip("wandb")

    def offline(rank):
        places = {f"WANDB_{name}_DIR": str(tmp_path / "wandb-home") for name in ("CACHE", "CONFIG", "DATA")}
        os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", **places)

    def spy(original, run, points, **options):
        if "train/loss" in points:
            with (tmp_path / "sent").open("a") as file:
                print(json.dumps([run.id, run.project, options["step"], points["train/loss"]]), file=file)
        original(run, points, **options)

    config = write_ds_config(tmp_path, 2, wandb={"enabled": True, "project": "mine"})
    job, hooks = Job(tmp_path, models(), deepspeed=config), (offline, patch(wandb.Run, "log", spy))
    teardown = patch(
        monitors.Monitors, "close", lambda close, *given, **named: (close(*given, **named), wandb.teardown())
    )
    job.run(*hooks, teardown, stop_at(3))
    job.run(*hooks, teardown)
    ids, projects, steps, losses = zip(*map(json.loads, (tmp_path / "sent").read_text().splitlines()), strict=True)
    assert (len(set(ids)), set(projects), steps) == (1, {"mine"}, tuple(range(1, 9)))
    assert list(losses) == logged(job.out)
    assert [path.name for path in job.out.glob("wandb/offline-run-*/*.wandb")] == [f"run-{ids[0]}.wandb"] * 2


def test_a_missing_monitor_is_refused_with_its_install_command(tmp_path, models):
    error = Job(tmp_path, models()).refused(lambda rank: sys.modules.update(wandb=None), report_to="wandb")
    assert 'pip install ".[monitors]"' in error


def test_the_plot_holds_both_losses(tmp_path, models):
    figure = pytest.importorskip("matplotlib.figure")

    def spy(original, drawn, *arguments, **options):
        lines = {line.get_label(): list(map(float, line.get_ydata())) for line in drawn.axes[0].lines}
        (tmp_path / "drawn.json").write_text(json.dumps(lines))
        original(drawn, *arguments, **options)

    job = Job(tmp_path, models(), plot_loss=True, val_size=2, eval_steps=3)
    job.run(patch(figure.Figure, "savefig", spy))
    expected = {"training": logged(job.out), "evaluation": logged(job.out, "eval_loss")}
    assert json.loads((tmp_path / "drawn.json").read_text()) == expected
    assert (job.out / "training_loss.png").read_bytes().startswith(b"\x89PNG")


def test_profile_records_steps_three_to_five_and_touches_no_run(tmp_path, models):
    job = Job(tmp_path, models(), profile=True)
    output = job.run()
    (trace,) = (tmp_path / "profiles").iterdir()
    names = [
        each["name"] for each in json.loads(trace.read_text())["traceEvents"] if each.get("cat") == "user_annotation"
    ]
    assert sorted(name for name in names if name.startswith("step ")) == ["step 3", "step 4", "step 5"]
    assert [names.count(name) for name in ("data", "forward", "backward", "optimizer")] == [3] * 4
    assert re.search(r"%.* aten::mm\n", output)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["profiles", "rows.jsonl", "zero1.json"]
    assert "Raise max_steps" in job.refused(max_steps=4)


def test_nvtx_ranges_nest_and_only_the_first_steps_wait_for_the_device(tmp_path, models):
    def as_on_a_gpu(original, self, *arguments):
        original(self, *arguments)
        self.on_gpu = True
        torch.cuda.nvtx.range_push = lambda name: print(f"<{name}>", end="")
        torch.cuda.nvtx.range_pop = lambda: print("</>", end="")
        torch.cuda.synchronize = lambda: print("!", end="")

    output = Job(tmp_path, models(), max_steps=14, logging_steps=99).run(
        patch(phases.PhaseTimer, "__init__", as_on_a_gpu)
    )
    ordinary = re.findall(r"<data></><step (\d+)><forward></><backward></><optimizer></>", output)
    assert ordinary == [str(step) for step in range(1, 15) if step != 10]
    assert output.count("</>") == len(re.findall(r"<\w", output))
    assert output[: output.index("<step 9>")].count("!") == 8  # once each, to be timed
    assert "!" not in output[output.index("<step 11>") :]


def shares_in(output):
    (line,) = re.findall(r"^time .*", output, re.MULTILINE)
    return line, {part: int(share) for part, share in re.findall(r"(\w+) (\d+)%[,;]", line)}


def costing(owner, name):
    """A hook by which each call takes an hour on the phases' clock, and no real time."""
    hours = []

    def hook(rank):
        phases.time = SimpleNamespace(perf_counter=lambda: time.perf_counter() + 3600 * len(hours))
        patch(owner, name, lambda original, *given, **named: (hours.append(1), original(*given, **named))[1])(rank)

    return hook


def test_slow_rows_are_named(tmp_path, models):
    line, shares = shares_in(Job(tmp_path, models()).run(costing(data.Batch, "to")))
    assert shares == {"data": 100, "compute": 0, "communication": 0, "optimizer": 0}
    assert "That is poor" in line and "wait for rows" in line


def test_a_slow_link_is_named_and_timing_changes_no_digit(tmp_path, models):
    from deepspeed.comm.torch import TorchBackend

    timed, plain = (Job(tmp_path / name, models(), ranks=2, stage=3, max_steps=4) for name in ("timed", "plain"))
    line, shares = shares_in(timed.run(costing(TorchBackend, "all_gather_into_tensor")))
    assert shares["communication"] == 100 and "ZeRO-3 gathers" in line
    plain.run(patch(phases.PhaseTimer, "over", lambda _, self, steps, engine: steps))
    assert_identical(timed.out, plain.out)


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        (1.0, "200% of this GPU's measured 100 TFLOP/s in use; 0:15:00 left. Something else used the GPU"),
        (4.0, "50% of this GPU's measured 100 TFLOP/s in use; 1:00:00 left. That is normal"),
        (
            40.0,
            "5% of this GPU's measured 100 TFLOP/s in use; 10:00:00 left. That is poor: a good 40% would leave 1:15:00",
        ),
    ],
)
def test_the_verdict_on_a_long_job(capsys, seconds, expected):
    """900 steps are left, each of 2e14 operations. The first step and one other also compiled."""
    dist = DistContext()
    dist.device = torch.device("cuda")
    ds_config = {"zero_optimization": {"stage": 1}}
    report = SpeedReport(dist, Settings(quantization_bit=4), ds_config, 1000, 18_000_000, 1e14, False, True)
    for step_seconds in (500, seconds, 300, seconds):
        report.add_step(Work(step_seconds, tokens=18_000, flops=2e14, micro_batches=1, steps=1))
    report.print(100, {"data": 1, "forward": 30, "backward": 60, "optimizer": 9})
    line = capsys.readouterr().out
    assert "data 1%, compute 90%, communication 0%, optimizer 9%" in line and expected in line
    assert ("drop quantization_bit" in line) == ("poor" in expected)


def test_under_nsys_the_steps_run_without_torch_s_profiler(tmp_path, models):
    output = Job(tmp_path, models(), profile=True).run(lambda rank: os.environ.update(ZEROLOOP_NSYS="1"))
    assert re.findall(r"step (\d)/8", output) == list("12345")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["rows.jsonl", "zero1.json"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nsys"), reason="needs Nsight Systems")
def test_launch_sh_wraps_the_steps_in_nsys(tmp_path, models):
    project, job = Project(tmp_path / "project", real=True), Job(tmp_path / "job", models())
    try:
        assert "The profiled steps are done" in project.launch("nsys", *flags(**job.settings)).ends()
    finally:
        project.kill_everything()
    assert len(list(project.folder.glob("profiles/*.nsys-rep"))) == 1
    assert not (project.folder / "out").exists()
