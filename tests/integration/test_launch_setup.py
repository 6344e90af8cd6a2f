"""launch.sh's set-up and prefetch, and the Dockerfile's steps. The first tests install empty stand-ins, offline."""

import json
import os
import re
import shutil
import site
import subprocess
import sys
import zipfile

import pytest
from support import harness
from support.launch import ROOT, Project, wait_for

from zeroloop.tools.launch.install import requirements

PYPROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
[project]
name = "zeroloop"
version = "1"
dependencies = [
    "torch>=2.10.0a0",  # a comment [with brackets]
    "deepspeed",
]
[project.optional-dependencies]
kernels = ["liger"]
"""
BACKEND = """
import os, shutil, time
def build_editable(folder, *_, **__):
    open("building", "w").close()
    while os.path.exists("stall"):
        time.sleep(0.1)
    return os.path.basename(shutil.copy("wheels/zeroloop-1-py3-none-any.whl", folder))
"""


def write_wheel(folder, name, version, needs=""):
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path


def make_python(folder, *options):
    """A Python with no packages, and its package folder."""
    subprocess.run([sys.executable, "-m", "venv", *options, folder], check=True)
    return folder / "bin" / "python", next(folder.glob("lib/*/site-packages"))


def versions(python):
    listing = subprocess.check_output([python, "-m", "pip", "list", "--format=json"], cwd="/")
    return {each["name"]: each["version"] for each in json.loads(listing)}


@pytest.fixture
def checkout(tmp_path):
    project = Project(tmp_path / "checkout")
    shutil.copytree(ROOT / "zeroloop", project.folder / "zeroloop")
    project.environment["PYTHONPATH"] = None
    yield project
    project.kill_everything()


@pytest.fixture
def offline(checkout):
    folder = checkout.folder
    (folder / "pyproject.toml").write_text(PYPROJECT)
    (folder / "backend.py").write_text(BACKEND)
    (folder / "constraints.txt").write_text("torch==2.14.1\ndeepspeed==1\n")
    (folder / "wheels").mkdir()
    for name, version in [("torch", "2.14.1"), ("torch", "2.15"), ("deepspeed", 2), ("liger", 1), ("zeroloop", 1)]:
        write_wheel(folder / "wheels", name, version)
    write_wheel(folder / "wheels", "deepspeed", 1, "Requires-Dist: torch\n")
    checkout.environment |= {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": "wheels", "PIP_CONFIG_FILE": os.devnull}
    checkout.environment |= {"PIP_CONSTRAINT": None}
    return checkout


def test_a_python_that_has_the_packages_is_used(checkout):
    shutil.copy(ROOT / "pyproject.toml", checkout.folder)
    assert checkout.launch("setup", "test").ends().strip() == sys.executable
    assert not (checkout.folder / ".venv").exists()


def test_requirements_are_read_as_toml_reads_them():
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    needed, optional = requirements(ROOT, "test")
    extras = project["optional-dependencies"]
    assert set(needed.values()) == {*project["dependencies"], *extras["test"]}
    assert {*needed.values(), *optional.values()} == set(project["dependencies"]).union(*extras.values())


@pytest.mark.slow
def test_an_interrupted_set_up_begins_again_and_a_gpu_gets_the_kernels(offline, tmp_path):
    offline.environment |= {"PYTHON": make_python(tmp_path / "bare", "--without-pip")[0]}
    offline.environment |= {"DS_ACCELERATOR": None, "CUDA_VISIBLE_DEVICES": None}
    offline.program("nvidia-smi", "echo 'GPU 0: A (UUID: GPU-aaaa)'")
    offline.launch("status").is_refused("no run was started")
    (offline.folder / "stall").touch()
    first = offline.launch("setup")
    wait_for((offline.folder / "building").exists, lambda: first.output)
    offline.kill_everything()
    # What a kill during unpacking leaves: a package that looks installed.
    half = next(offline.folder.glob(".venv/lib/*/site-packages"))
    for name, version in {"torch": "2.11", "deepspeed": 1}.items():
        zipfile.ZipFile(write_wheel(tmp_path, name, version)).extractall(half)
    (offline.folder / "stall").unlink()

    python = offline.launch("setup").ends().splitlines()[-1]
    assert python == str(offline.folder / ".venv/bin/python")
    assert versions(python).items() >= {"torch": "2.14.1", "deepspeed": "1", "liger": "1"}.items()
    assert offline.launch("setup").ends() == f"{python}\n"


@pytest.mark.slow
@pytest.mark.parametrize(("version", "kept"), [("2.10.0a0+b4e4ee8.nv25.12", True), ("2.9.1", False)])
def test_an_installed_torch_is_never_replaced(offline, tmp_path, version, kept):
    system, packages = make_python(tmp_path / "system")
    zipfile.ZipFile(write_wheel(tmp_path, "torch", version)).extractall(packages)
    before = versions(system)
    command = offline.launch("setup", PYTHON=system)
    if kept:
        found = versions(command.ends().splitlines()[-1])
        assert (found["torch"], found["deepspeed"], found.get("liger")) == (version, "1", None)
    else:
        command.is_refused("torch 2.9.1", "never replaced")
        assert not (offline.folder / ".venv").exists()
    assert versions(system) == before


@pytest.mark.slow
def test_prefetch_on_a_bare_python_lets_training_go_offline(checkout, tmp_path):
    for name in ("pyproject.toml", "constraints.txt", "train.py", "model_setup.py", "data.py", "checkpoint.py"):
        shutil.copy(ROOT / name, checkout.folder)
    shutil.copytree(ROOT / "recipes", checkout.folder / "recipes")
    checkout.environment |= {"HF_HOME": tmp_path / "hub", "HF_HUB_CACHE": None}
    bare, _ = make_python(tmp_path / "bare", "--without-pip")
    assert "quickstart/held_out.jsonl" in checkout.launch("prefetch", PYTHON=bare).ends()
    assert "torch" not in versions(checkout.folder / ".venv-prefetch/bin/python")
    assert [path.name for path in tmp_path.glob("hub/hub/*/snapshots/*/**/*.safetensors")] == ["model.safetensors"]
    assert not list(tmp_path.glob("hub/**/*.onnx"))
    words = ("--max_steps=1", "--global_batch_size=1", "--show_answers=0", "--eval_strategy=no")
    assert "Saved the adapter" in checkout.launch("start", *words, HF_HUB_OFFLINE=1).ends()


def test_prefetch_lets_a_users_own_settings_through_and_names_what_is_missing(checkout, models):
    harness.write_rows(checkout.folder / "rows.jsonl", harness.conversations(2))
    (checkout.folder / "job.yaml").write_text(f"model_name_or_path: {models()}\ndataset: rows.jsonl\nmine: [a, b]\n")
    checkout.environment["HF_HUB_OFFLINE"] = 1
    output = checkout.launch("prefetch", "job.yaml", "--smoothing", "0.1").ends()
    assert "mine, smoothing" in output and "rows.jsonl" in output
    checkout.launch("prefetch", "job.yaml", "--dataset=row.jsonl").is_refused("Did you mean rows.jsonl?")
    checkout.launch("prefetch", "job.yaml", "--model_name_or_path=no/such").is_refused("no/such", "cannot be fetched")


@pytest.mark.slow
def test_the_dockerfiles_steps_keep_torch_and_leave_a_python_that_runs_copied_root_files(tmp_path, models):
    """No Docker is needed: the base image is played by a Python that has this one's packages, and an old torchao."""
    python, packages = make_python(tmp_path / "image")
    (packages / "image.pth").write_text("\n".join(site.getsitepackages()))
    subprocess.run([python, "-m", "pip", "install", "-q", write_wheel(tmp_path, "torchao", "0.15.0")], check=True)
    before, context = versions(python), tmp_path / "context"
    context.mkdir()
    for name in re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, context / name)
    steps = re.findall(r"^RUN (.+)", (ROOT / "Dockerfile").read_text().replace("\\\n", ""), re.M)
    path = {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}
    for step in steps:
        subprocess.run(step, shell=True, check=True, cwd=context, env=os.environ | path)
    after = versions(python)
    assert "torchao" not in after and (after["torch"], after["torchvision"]) == (before["torch"], before["torchvision"])
    assert not list(packages.glob("torch*")) and not (packages / "train.py").exists()
    shutil.rmtree(context)

    project = Project(tmp_path / "copies")
    shutil.copytree(packages / "zeroloop" / "project", project.folder, dirs_exist_ok=True)
    rows = harness.write_rows(tmp_path / "rows.jsonl", harness.conversations(4))
    words = harness.flags(model_name_or_path=models(), dataset=rows, max_steps=2, output_dir="out", num_gpus=2)
    try:
        assert "2 x CPU" in project.launch("start", *words, PYTHON=python, PYTHONPATH=None).ends()
    finally:
        project.kill_everything()
    assert harness.final_weights(project.folder / "out") and not (project.folder / ".venv").exists()
