"""A short run that can be stopped, killed, damaged and started again."""

import json
import os
import shutil
import signal

import torch

import train
from support.harness import conversations, final_weights, logged, run_train, write_ds_config, write_rows
from zeroloop.memory import trial
from zeroloop.run.training_run import TrainingRun

# Ten rows in steps of four: an epoch is three steps, the last of them short.
ROWS, STEPS, BATCH, RATE = conversations(10), 8, 4, 2e-4


class Job:
    """One command, with `out` under `folder` as its output_dir."""

    def __init__(self, folder, model, **settings):
        folder.mkdir(exist_ok=True)
        self.folder, self.out, self.model = folder, folder / "out", model
        self.settings = {
            "model_name_or_path": model,
            "dataset": write_rows(folder / "rows.jsonl", ROWS),
            "max_steps": STEPS,
            "global_batch_size": BATCH,
            "learning_rate": RATE,
            "logging_steps": 1,
            "output_dir": "out",
        } | settings

    def start(self, *hooks, **changes):
        """Each hook is called with the rank, in its process, before train.py starts."""
        settings = self.settings | changes
        stage, offload = settings.pop("stage", 1), settings.pop("offload", False)
        settings.setdefault("deepspeed", write_ds_config(self.folder, stage, offload))
        return run_train(self.folder, before=lambda rank: [hook(rank) for hook in hooks], **settings)

    def run(self, *hooks, **changes):
        return self.start(*hooks, **changes).succeeded().output

    def refused(self, *hooks, **changes):
        return the_error(self.start(*hooks, **changes))

    def copy(self, folder):
        shutil.copytree(self.folder, folder, dirs_exist_ok=True)
        return Job(folder, self.model, **{name: value for name, value in self.settings.items() if name != "dataset"})

    def checkpoints(self, out=None):
        return sorted(int(path.name.split("-")[1]) for path in (out or self.out).glob("checkpoint-*"))

    def read(self, name):
        return json.loads((self.out / name).read_text())

    def on_nodes(self, *names):
        """A hook that makes each rank a node, with a working folder of that name for a disk."""

        def hook(rank):
            os.environ["LOCAL_RANK"] = "0"
            (self.folder / names[rank]).mkdir(exist_ok=True)
            os.chdir(self.folder / names[rank])

        return hook


def resume_arguments(out):
    return [out / "recipe.yaml", f"--output_dir={out}"]


def the_error(outcome, status=2, messages=1):
    assert set(outcome.statuses) == {status}, outcome.output
    assert outcome.output.count("error: ") == messages, outcome.output
    assert "Traceback" not in outcome.output, outcome.output
    return outcome.output[outcome.output.index("error: ") :]


def patch(owner, name, replacement, ranks=None):
    """A hook that puts replacement(original, ...) in the place of a function."""

    def hook(rank):
        original = getattr(owner, name)
        if ranks is None or rank in ranks:
            setattr(owner, name, lambda *arguments, **options: replacement(original, *arguments, **options))

    return hook


def at_step(step, action, ranks=None):
    """A hook that calls action(run) once that step's update is made."""

    def log(original, run, number, *arguments, **metrics):
        if number == step:
            action(run)
        original(run, number, *arguments, **metrics)

    return patch(TrainingRun, "log", log, ranks)


def stop_at(step):
    return at_step(step, lambda run: run.dist.rank == run.dist.world_size - 1 and signal.raise_signal(signal.SIGTERM))


def try_heaviest_on_the_cpu_too(rank):
    """A hook. On a GPU, a backward pass of zero weight comes before the checkpoint is loaded."""
    build_engine = train.build_engine
    print_summary = train.print_summary
    engines = []

    def build_and_keep_engine(*arguments):
        engines.append(build_engine(*arguments))
        return engines[0]

    def summarise_and_try(model, plan, settings, schedule, train_dataset, eval_dataset):
        print_summary(model, plan, settings, schedule, train_dataset, eval_dataset)
        train.try_heaviest_micro_batch(engines[0], train_dataset, plan)

    train.build_engine = build_and_keep_engine
    train.print_summary = summarise_and_try


def try_on_the_cpu_too(rank):
    """A hook. train.py runs the trial only on a GPU."""
    engines = []

    def build_engine(original, *arguments):
        engines.append(original(*arguments))
        return engines[0]

    def plan_and_try(original, model, settings, ds_config, dataset, *arguments):
        def plan_for(budget):
            return original(model, settings, ds_config, dataset, *arguments[:-1], budget)

        plan = plan_for(arguments[-1])
        model.apply_plan(plan.memory)
        return trial.try_heaviest_micro_batch(engines[0], dataset, plan, plan_for)

    patch(train, "build_engine", build_engine)(rank)
    patch(train, "plan_micro_batches", plan_and_try)(rank)


def die(*_):
    signal.raise_signal(signal.SIGKILL)


def assert_identical(out, expected):
    assert logged(out, "current_steps") == logged(expected, "current_steps")
    assert logged(out) == logged(expected)
    torch.testing.assert_close(final_weights(out), final_weights(expected), atol=0, rtol=0)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
