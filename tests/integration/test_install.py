"""Installed outside the checkout, in a Python that borrows this one's other packages."""

import json
import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile

import pytest
from support.harness import ROOT, conversations, final_weights, flags, logged, write_ds_config, write_rows
from support.launch import Project
from support.reference import plain_loop
from support.runs import contents

from zeroloop.tools.project import COPIED

pytestmark = pytest.mark.slow

PIP = (sys.executable, "-m", "pip")


def call(*command, folder):
    unset = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    done = subprocess.run(list(map(str, command)), cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, so that changes which are not yet committed are tested too."""
    folder = tmp_path_factory.mktemp("repository")
    for name in (*COPIED, "zeroloop", "tests", "pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    call("git", "init", folder=folder)
    call("git", "add", ".", folder=folder)
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    call("git", *author, "commit", "-m", "The working tree", folder=folder)
    return folder


def install(source, folder):
    """The bin folder of a new environment that has zeroloop from this source."""
    venv.create(folder / "env")
    call(*PIP, "--python", folder / "env/bin/python", "install", "--no-deps", "--no-compile", source, folder=folder)
    # A folder that is listed here has its own .pth files passed over, so the checkout stays out of reach.
    (next(folder.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return folder / "env/bin"


@pytest.fixture(scope="module")
def from_wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(*PIP, "wheel", "--no-deps", repository, folder=folder)
    (wheel,) = folder.glob("zeroloop-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name.split("/")[0] for name in archive.namelist() if ".dist-info/" not in name} == {"zeroloop"}
    return install(wheel, folder)


@pytest.fixture(scope="module")
def from_git(repository, tmp_path_factory):
    return install(f"git+{repository.as_uri()}", tmp_path_factory.mktemp("git"))


def installed_files(programs):
    (package,) = programs.parent.glob("lib/*/site-packages/zeroloop")
    return {name: content for name, content in contents(package).items() if name.suffix != ".pyc"}


def test_both_sources_install_the_same_and_either_trains(from_wheel, from_git, tmp_path, models):
    """One test, since parallel workers would each install again. The files are equal, so each part runs once."""
    assert installed_files(from_wheel) == installed_files(from_git)
    check_the_quick_start(from_git, tmp_path)
    check_an_edited_copy(from_wheel, tmp_path, models())


def check_the_quick_start(programs, folder):
    output = call(programs / "zeroloop", "train", *flags(max_steps=1, show_answers=0), folder=folder)
    (out,) = folder.glob("runs/SmolLM2-135M-Instruct-train-*")
    assert f"Read 120 rows from {os.path.relpath(programs.parent, folder)}" in output
    assert logged(out)[0] > 0 and logged(out, "eval_loss")[0] > 0 and final_weights(out)


def check_an_edited_copy(programs, tmp_path, model):
    """It trains with its own code, stops, and resumes on two ranks."""
    call(programs / "zeroloop", "init", "copy", folder=tmp_path)
    copy, rows = tmp_path / "copy", conversations(8)
    for name in ("launch.sh", "hostfile.example", "ds_configs/zero3.json", "examples/edits/pairs.jsonl"):
        assert (copy / name).read_bytes() == (ROOT / name).read_bytes()
    call("git", "apply", "examples/edits/lora_plus.patch", folder=copy)
    script, update = copy / "train.py", "        set_learning_rate(optimizer, step, run)\n"
    stop = "        if step == 2:  # as `launch.sh stop` would\n            (run.folder.path / 'stop').touch()\n"
    script.write_text(script.read_text().replace(update, update + stop))

    job = flags(model_name_or_path=model, dataset=write_rows(copy / "rows.jsonl", rows), output_dir="out")
    job += flags(max_steps=4, global_batch_size=4, learning_rate=1e-3, loraplus_lr_ratio=3, logging_steps=1)
    job += flags(deepspeed=write_ds_config(copy, 2))
    shell = Project(tmp_path / "shell")
    active = {"cwd": copy, "PYTHON": None, "PYTHONPATH": None, "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    try:
        shell.run("bash", "launch.sh", "start", *job, **active).ends()
        assert json.loads((copy / "out/status.json").read_text())["step"] == 2
        output = shell.run("bash", "launch.sh", "resume", "--num_gpus", 2, **active).ends()
    finally:
        shell.kill_everything()
    assert "Resuming from" in output and "2 x CPU" in output and not (copy / ".venv").exists()

    def groups(trained):
        rates = {"lora_A": 1e-3, "lora_B": 3e-3}
        return [
            {"params": [p for name, p in trained.named_parameters() if part in name], "lr": rate, "weight_decay": 0}
            for part, rate in rates.items()
        ]

    losses, _, _ = plain_loop(model, rows, 4, 4, 1e-3, lora={}, groups=groups)
    assert logged(copy / "out") == pytest.approx(losses, rel=1e-4)
