"""Copies of the released root files, patches and launch.sh train, resume and export on the current package."""

import importlib
import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from peft import get_peft_model_state_dict
from PIL import Image
from safetensors.torch import load_file
from support import images, reference
from support.cli import logits, plain, zeroloop
from support.dataset import write_jsonl
from support.harness import conversations, final_weights, flags, fork, logged, run_train, write_ds_config, write_rows
from support.launch import Project
from support.runs import assert_identical, the_error

from zeroloop.tools.project import init

RELEASED = Path(__file__).with_name("released")
MODULES = ("train", "model_setup", "data", "checkpoint")
ROWS, BATCH, STEPS, RATE = conversations(9), 4, 4, 1e-3


def forget_the_current_root_files():
    for name in MODULES:
        del sys.modules[name]


class ReleasedCopy:
    """A user's folder with the released files, and perhaps one of the released patches."""

    def __init__(self, folder, model, patch=None, **settings):
        shutil.copytree(RELEASED, folder, dirs_exist_ok=True)
        if patch:
            subprocess.run(["git", "apply", f"edits/{patch}.patch"], cwd=folder, check=True)
        self.folder = folder
        self.settings = {
            "model_name_or_path": model,
            "dataset": write_rows(folder / "chats.jsonl", ROWS),
            "global_batch_size": BATCH,
            "max_steps": STEPS,
            "learning_rate": RATE,
            "logging_steps": 1,
            "save_steps": 2,
            "micro_batch_tokens": 150,
        } | settings

    def start(self, output_dir="out", ranks=1, stage=None, before=None, **changes):
        settings = self.settings | {"output_dir": output_dir} | changes
        if stage:
            settings["deepspeed"] = write_ds_config(self.folder, stage)

        def work(rank):
            os.chdir(self.folder)
            forget_the_current_root_files()
            sys.path.insert(0, str(self.folder))
            train = importlib.import_module("train")
            assert Path(train.__file__).parent == self.folder
            if before:
                before(train)
            train.main(flags(**settings))

        return fork(work, ranks)

    def rewind(self, source, target):
        """Copy a finished run as a crash in its last step would have left it."""
        later = shutil.ignore_patterns("final", f"checkpoint-{STEPS}")
        shutil.copytree(self.folder / source, self.folder / target, ignore=later)


@pytest.fixture
def tiny(models):
    return models(num_hidden_layers=1)


@pytest.mark.parametrize(("ranks", "stage"), [(1, None), (2, 3)])
def test_they_train_resume_and_export(tmp_path, tiny, ranks, stage):
    losses, _, expected = reference.plain_loop(tiny, ROWS, STEPS, BATCH, RATE, lora={})
    copy = ReleasedCopy(tmp_path, tiny, eval_dataset=tmp_path / "chats.jsonl", show_answers=1)
    output = copy.start("out", ranks, stage).succeeded().output
    assert re.search(r"^fast .*fused layers", output, re.M)
    assert "\nafter " in output
    assert logged(tmp_path / "out") == pytest.approx(losses, abs=1e-5)
    torch.testing.assert_close(final_weights(tmp_path / "out"), get_peft_model_state_dict(expected), atol=3e-5, rtol=0)

    copy.rewind("out", "resumed")
    assert "Resuming from" in copy.start("resumed", ranks, stage).succeeded().output
    assert_identical(tmp_path / "resumed", tmp_path / "out")
    assert "This run is finished" in copy.start("resumed", ranks, stage).succeeded().output

    # Exporting a checkpoint runs the released model_setup.py that the run folder keeps.
    assert (tmp_path / "out/code/model_setup.py").read_bytes() == (RELEASED / "model_setup.py").read_bytes()
    zeroloop(tmp_path, "export", f"out/checkpoint-{STEPS}", "merged", "--merge").succeeded()
    torch.testing.assert_close(logits(plain(tmp_path / "merged")), logits(expected.eval()), atol=1e-3, rtol=0)

    arguments = ("evaluate", "out", "--max_new_tokens", 0, "--output", "measured")
    zeroloop(tmp_path, *arguments, before=forget_the_current_root_files).succeeded()
    measured = json.loads((tmp_path / "measured/metrics.json").read_text())["metrics"]["loss"]
    assert [measured] == pytest.approx(logged(tmp_path / "out", "eval_loss"), abs=1e-4)


def test_their_run_continues_in_another_layout_and_under_the_current_root_files(tmp_path, tiny):
    losses, _, _ = reference.plain_loop(tiny, ROWS, STEPS, BATCH, RATE)
    copy = ReleasedCopy(tmp_path, tiny, finetuning_type="full", save_steps=1, save_total_limit=3)
    copy.start("out").succeeded()
    assert not (tmp_path / "out/checkpoint-1").exists()

    copy.rewind("out", "sharded")
    (tmp_path / "sharded/checkpoint-3/manifest.json").write_text("{}")
    output = copy.start("sharded", 2, 2).succeeded().output
    assert "Passing over" in output and "checkpoint-2, saved in another layout" in output
    assert logged(tmp_path / "sharded") == pytest.approx(losses, abs=1e-5)

    copy.rewind("out", "current")
    assert "Resuming from" in run_train(tmp_path, **copy.settings, output_dir="current").succeeded().output
    assert_identical(tmp_path / "current", tmp_path / "out")


def test_their_other_modes_and_their_errors(tmp_path, tiny):
    copy = ReleasedCopy(tmp_path, tiny)
    assert "9 kept" in copy.start(preview=1).succeeded().output
    assert "The dry run passed" in copy.start(dry_run=True).succeeded().output
    assert "Did you mean lora_rank" in the_error(copy.start(ranks=2, lora_rnak=4))
    assert "no module q_prj" in the_error(copy.start(ranks=2, lora_target="q_prj"))

    def rising_eval_loss(train):
        train.evaluate = lambda engine, rows, run: float(run.step)

    best = {"val_size": 2, "eval_steps": 2, "load_best_model_at_end": True}
    assert "weights of step 2" in copy.start("best", before=rising_eval_loss, **best).succeeded().output


def test_they_keep_the_schedule_of_a_deepspeed_config_and_resolve_settings_in_place(tmp_path, tiny):
    scheduler = {"type": "WarmupLR", "params": {"warmup_num_steps": 4, "warmup_type": "linear"}}
    config = write_ds_config(tmp_path, 1, scheduler=scheduler)
    copy = ReleasedCopy(tmp_path, tiny, deepspeed=config, global_batch_size=None, micro_batch_tokens=None)

    def check_settings(train):
        loop = train.train

        def checked(run, settings):
            loop(run, settings)
            assert run.settings is settings
            assert (settings.global_batch_size, settings.precision, settings.cutoff_len) == (16, "fp32", 512)
            assert isinstance(settings.micro_batch_tokens, int)

        train.train = checked

    copy.start(before=check_settings).succeeded()
    assert logged(tmp_path / "out", "lr") == pytest.approx([0, 0, RATE / 4, RATE / 2])


def test_they_train_on_images_and_save_before_a_damaged_one(tmp_path, tmp_path_factory):
    model = images.tiny_model(tmp_path_factory.getbasetemp(), "qwen2_5_vl")
    rows = images.mixed_rows(tmp_path)
    settings = {"dataset": write_jsonl(tmp_path / "pages.jsonl", rows), "image_max_pixels": images.MAX_PIXELS}
    copy = ReleasedCopy(tmp_path, model, **settings)
    copy.start().succeeded()
    inputs = [images.own_inputs(model, "qwen2_5_vl", row, tmp_path) for row in rows]
    losses, _, _ = images.plain_loop(model, inputs, STEPS, BATCH, RATE, True, False, False)
    assert logged(tmp_path / "out") == pytest.approx(losses, abs=1e-5)

    # The image of step 2 has a whole header, so the damage shows only when it is decoded.
    order = [int(reference.rows_of_step(step, 3, 1, 42)[0]) for step in (1, 2, 3)]
    for number in range(3):
        Image.effect_noise((56, 56), 64).save(tmp_path / f"page-{number}.png")
    damaged = tmp_path / f"page-{order[1]}.png"
    damaged.write_bytes(damaged.read_bytes()[:-1000])
    pages = [{"question": "<image>What?", "answer": "Noise.", "images": [f"page-{n}.png"]} for n in range(3)]
    changes = {"dataset": write_jsonl(tmp_path / "damaged.jsonl", pages), "global_batch_size": 1}
    assert "Step 1 is saved" in the_error(copy.start("damaged", **changes))
    assert (tmp_path / "damaged/checkpoint-1/manifest.json").is_file()


PAIRS = [{"prompt": chat[:-1], "chosen": chat[-1:], "rejected": "no"} for chat in ROWS]
PATCH_SETTINGS = {"weighted_loss": {"stop_weight": 3}, "lora_plus": {"loraplus_lr_ratio": 4}, "dpo": {"dpo_beta": 0.3}}


@pytest.mark.parametrize("patch", PATCH_SETTINGS)
@pytest.mark.slow
def test_a_released_patch_gives_the_losses_of_the_current_one(tmp_path, tiny, patch):
    """tests/integration/test_examples.py holds the current patches against plain PyTorch and TRL."""
    settings = dict(PATCH_SETTINGS[patch], val_size=2)
    if patch == "dpo":
        settings["dataset"] = write_jsonl(tmp_path / "pairs.jsonl", PAIRS)
    copy = ReleasedCopy(tmp_path / "released", tiny, patch, **settings)
    copy.start("out").succeeded()
    copy.rewind("out", "resumed")
    assert "Resuming from" in copy.start("resumed", 2, 3).succeeded().output

    init([str(tmp_path / "current")])
    subprocess.run(["git", "apply", f"examples/edits/{patch}.patch"], cwd=tmp_path / "current", check=True)
    arguments = flags(**copy.settings, output_dir="out")
    zeroloop(tmp_path / "current", "train", *arguments, before=forget_the_current_root_files).succeeded()

    expected = tmp_path / "current/out"
    fields = ("loss", "eval_loss", "smooth_margin") if patch == "dpo" else ("loss", "eval_loss")
    for out in (copy.folder / "out", copy.folder / "resumed"):
        for field in fields:
            assert logged(out, field) and logged(out, field) == pytest.approx(logged(expected, field), abs=1e-4)
    if patch == "dpo":
        assert logged(expected)[0] == pytest.approx(math.log(2), abs=1e-5)


def test_they_resume_a_run_folder_of_format_1(tmp_path):
    shutil.copytree(RELEASED.with_name("format_v1"), tmp_path, dirs_exist_ok=True)
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    arguments = ("train", "run/recipe.yaml", "--output_dir", "run")
    assert "Resuming from" in zeroloop(tmp_path, *arguments, before=forget_the_current_root_files).succeeded().output
    expected = load_file(tmp_path / "expected.safetensors")
    torch.testing.assert_close(final_weights(tmp_path / "run"), expected, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_the_released_launch_sh_starts_stops_and_resumes(tmp_path, tiny):
    project = Project(tmp_path)
    copy = ReleasedCopy(tmp_path, tiny, max_steps=100_000, save_steps=100_000, output_dir="out")
    try:
        first = project.launch("start", *flags(**copy.settings)).shows("step 2/")
        project.launch("stop").ends()
        first.ends()
        assert "stopped" in project.launch("status").ends()
        second = project.launch("resume").shows("Resuming from").shows("tokens/s")
        project.launch("stop").ends()
        second.ends()
        assert "Resuming from" in project.launch("logs").ends()
        project.launch("prefetch", *flags(**copy.settings)).ends()
    finally:
        project.kill_everything()
    steps = logged(tmp_path / "out", "current_steps")
    assert steps == list(range(1, len(steps) + 1))
    assert len(list((tmp_path / "out").glob("checkpoint-*"))) == 2


def test_an_edited_encode_reads_the_released_members_of_its_record_and_encoder(tmp_path, tiny):
    copy = ReleasedCopy(tmp_path, tiny)
    first_statement = "    content = recognise(record, settings)\n"
    edit = (
        "    assert (record.names, record.files) == ({}, {})\n"
        f"    assert {str(tmp_path)!r} in record.folders\n"
        "    eos = encoder.tokenizer.eos_token\n"
        "    assert encoder.marker_ids(eos) == {encoder.added[eos]} == {encoder.tokenizer.eos_token_id}\n"
        "    assert eos in encoder.turns.turn_markers\n"
        "    if record.place.endswith('line 2'):\n"
        "        return record.drop('it is the second')\n"
    )
    source = (tmp_path / "data.py").read_text()
    (tmp_path / "data.py").write_text(source.replace(first_statement, edit + first_statement))
    output = copy.start(preview=1).succeeded().output
    assert "8 kept" in output and "1 dropped, since it is the second" in output


def check_members_of_rows(rows):
    assert (rows.facts["kept"], rows.facts["tally"]["read"]) == (len(ROWS), len(ROWS))
    assert rows.bounds[-1] == sum(len(rows[index][0]["input_ids"]) for index in range(len(ROWS)))
    subset = rows.select([1, 4, 7])
    subset.choose(subset.entries[1:], subset.first_sequence[1:])
    assert subset.fingerprint == rows.select([4, 7]).fingerprint

    lengths = [len(rows[index][0]["input_ids"]) for index in (4, 7)]
    num_targets = [(rows[index][0]["labels"][1:] != -100).sum() for index in (4, 7)]
    assert subset.entries["sequences"].tolist() == [1, 1]
    assert subset.entries["length"].tolist() == subset.entries["longest"].tolist() == lengths
    assert subset.entries["trained"].tolist() == num_targets

    folder = Path(rows.columns["input_ids"].base.filename).parent
    reopened = type(rows)(folder, rows.facts)
    assert (reopened.fingerprint, reopened.facts) == (rows.fingerprint, rows.facts)
    assert reopened.entries.dtype.names == rows.entries.dtype.names
    assert reopened[4][0]["input_ids"].tolist() == rows[4][0]["input_ids"].tolist()


def check_members_of_run(run, step):
    peers = run.peers
    assert (peers.count, peers.local_rank, peers.nodes(), peers.on_node(0)) == (2, run.rank, [0], [0, 1])
    assert peers.any(run.rank == 1, False) == [True, False]
    total = torch.tensor(run.rank + 1)
    torch.distributed.all_reduce(total, group=peers.group)
    assert total == 3
    assert (run.pid, run.interruptible, run.held_out) == (os.getpid(), False, None)
    assert run.skips.counts() == tuple(run.progress()["skipped"]) == (0, 0)
    assert run.log_in_use() is run.journal
    run.record["note"] = step
    run.write_record()
    assert json.loads((run.folder / "run.json").read_text())["note"] == step


def check_members_of_model(model, batch):
    assert model.mismatch() is None
    assert model.agreed("second" if torch.distributed.get_rank() else None) == "second"
    with torch.no_grad():
        torch.testing.assert_close(model.padded(batch)[0], model(batch).log_probs, atol=1e-4, rtol=0)

    x, weight, targets = torch.randn(3, 8), torch.randn(8), torch.tensor([0, 5, 7])
    torch.testing.assert_close(model.operations.norm(x, weight, 1e-6, 0)[0], F.rms_norm(x, [8], weight, 1e-6))
    torch.testing.assert_close(model.operations.gate(x, "silu"), F.silu(x[:, :4]) * x[:, 4:])
    log_probs = model.operations.score(x, targets, 1.0, None, False)
    torch.testing.assert_close(log_probs, -F.cross_entropy(x, targets, reduction="none"))


def check_members_of_shards(shards, saved):
    model = shards.engine.module
    parameters = {name: parameter for parameter, name in model.names.items()}
    whole = shards.gathered(parameters, True)
    assert shards.zero.param_groups is shards.engine.optimizer.param_groups
    for shard, (master, group, spans) in zip(shards.shards, shards.spans(), strict=True):
        assert shard.master is master and shard.group == group
        assert shard.pieces == [piece for span in spans for piece in shards.cut(*span)]
        with shards.resident(shard) as state:
            assert state["exp_avg"].shape == master.shape
        for name, start, offset, length in shard.pieces:
            assert torch.equal(master[offset : offset + length], whole[name].flatten()[start : start + length])

    saved.check_parameters(shards)
    lost = [(0, saved.manifest["client_state"], "fails its checksum")]
    assert saved.explain_loss(shards.run, lost).endswith("from rank 0, fails its checksum")


def test_an_edited_loop_uses_released_members_that_the_root_files_do_not(tmp_path, tiny):
    def check_after_each_save(train):
        from zeroloop.compute import Batch
        from zeroloop.run import Checkpoint, Shards

        save = train.checkpoint.save

        def save_and_check(engine, run, step):
            save(engine, run, step)
            rows, _ = train.data.load(run.settings, train.model_setup.load_tokenizer(run.settings))
            check_members_of_rows(rows)
            check_members_of_run(run, step)
            check_members_of_model(engine.module, Batch.of([*rows[0], *rows[1]]))
            check_members_of_shards(Shards(engine, run), Checkpoint(run.folder / f"checkpoint-{step}"))
            print("The members hold")

        train.checkpoint.save = save_and_check

    copy = ReleasedCopy(tmp_path, tiny)
    assert "The members hold" in copy.start("out", 2, 2, before=check_after_each_save).succeeded().output
    losses, _, _ = reference.plain_loop(tiny, ROWS, STEPS, BATCH, RATE, lora={})
    assert logged(tmp_path / "out") == pytest.approx(losses, abs=1e-5)
