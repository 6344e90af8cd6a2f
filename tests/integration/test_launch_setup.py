"""launch.sh's set-up and prefetch, and the Dockerfile's steps. The set-up tests install empty wheels, offline."""

import json
import os
import re
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import packaging
import pytest
from support import harness
from support.launch import ROOT, Project, wait_for

from zeroloop.tools.launch.install import read_requirements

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
# A build backend for zeroloop itself. It blocks while a file named `stall` exists, so that a test can interrupt pip.
BACKEND = """
import os, shutil, time
def build_editable(folder, *_, **__):
    open("building", "w").close()
    while os.path.exists("stall"):
        time.sleep(0.1)
    return os.path.basename(shutil.copy("wheels/zeroloop-1-py3-none-any.whl", folder))
"""


def write_wheel(folder, name, version, extra_metadata=""):
    """A wheel with metadata and no code."""
    path = folder / f"{name}-{version}-py3-none-any.whl"
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{extra_metadata}")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "".join(f"{info}/{file},,\n" for file in ("METADATA", "WHEEL", "RECORD")))
    return path


def make_python(folder):
    """Make an empty virtual environment, without even pip. Returns its Python and its site-packages."""
    venv.create(folder, symlinks=True)
    return folder / "bin" / "python", next(folder.glob("lib/*/site-packages"))


def installed_versions(python):
    code = (
        "import importlib.metadata as metadata, json\n"
        "print(json.dumps({package.name: metadata.version(package.name) for package in metadata.distributions()}))"
    )
    return json.loads(subprocess.check_output([python, "-c", code], cwd="/"))


@pytest.fixture
def checkout(tmp_path):
    """A project with its own copy of the zeroloop package, as in a git checkout."""
    project = Project(tmp_path / "checkout")
    shutil.copytree(ROOT / "zeroloop", project.folder / "zeroloop")
    project.environment["PYTHONPATH"] = None
    yield project
    project.kill_everything()


@pytest.fixture
def offline(checkout):
    """A checkout whose pip sees only a folder of empty wheels."""
    folder = checkout.folder
    (folder / "pyproject.toml").write_text(PYPROJECT)
    (folder / "backend.py").write_text(BACKEND)
    (folder / "constraints.txt").write_text("torch==2.14.1\ndeepspeed==1\n")
    (folder / "wheels").mkdir()
    for name, version in [("torch", "2.14.1"), ("torch", "2.15"), ("deepspeed", 2), ("liger", 1), ("zeroloop", 1)]:
        write_wheel(folder / "wheels", name, version)
    write_wheel(folder / "wheels", "deepspeed", 1, "Requires-Dist: torch\n")
    checkout.environment |= {
        "PIP_NO_INDEX": 1,
        "PIP_FIND_LINKS": "wheels",
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_CONSTRAINT": None,
    }
    return checkout


def test_a_python_that_has_the_packages_is_used(checkout):
    shutil.copy(ROOT / "pyproject.toml", checkout.folder)
    assert checkout.launch("setup", "test").ends().strip() == sys.executable
    assert not (checkout.folder / ".venv").exists()


def test_requirements_are_read_as_toml_reads_them():
    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required, optional = read_requirements(ROOT, "test")
    extras = project["optional-dependencies"]
    assert set(required.values()) == {*project["dependencies"], *extras["test"]}
    assert {*required.values(), *optional.values()} == set(project["dependencies"]).union(*extras.values())


@pytest.mark.slow
def test_an_interrupted_set_up_begins_again_and_a_gpu_gets_the_kernels(offline, tmp_path):
    bare_python, _ = make_python(tmp_path / "bare")
    offline.environment |= {"PYTHON": bare_python, "DS_ACCELERATOR": None, "CUDA_VISIBLE_DEVICES": None}
    offline.program("nvidia-smi", "echo 'GPU 0: A (UUID: GPU-aaaa)'")
    offline.launch("status").is_refused("no run was started")
    (offline.folder / "stall").touch()
    interrupted = offline.launch("setup")
    wait_for((offline.folder / "building").exists, lambda: interrupted.output)
    offline.kill_everything()
    # A kill during unpacking leaves packages that only look installed.
    site_packages = next(offline.folder.glob(".venv/lib/*/site-packages"))
    for name, version in {"torch": "2.11", "deepspeed": 1}.items():
        zipfile.ZipFile(write_wheel(tmp_path, name, version)).extractall(site_packages)
    (offline.folder / "stall").unlink()

    python = offline.launch("setup").ends().splitlines()[-1]
    assert python == str(offline.folder / ".venv/bin/python")
    assert installed_versions(python).items() >= {"torch": "2.14.1", "deepspeed": "1", "liger": "1"}.items()
    assert offline.launch("setup").ends() == f"{python}\n"


@pytest.mark.slow
@pytest.mark.parametrize(("version", "is_supported"), [("2.10.0a0+b4e4ee8.nv25.12", True), ("2.9.1", False)])
def test_an_installed_torch_is_never_replaced(offline, tmp_path, version, is_supported):
    system_python, packages = make_python(tmp_path / "system")
    zipfile.ZipFile(write_wheel(tmp_path, "torch", version)).extractall(packages)
    (packages / "packaging").symlink_to(Path(packaging.__file__).parent)  # to compare versions, as pip's copy would
    before = installed_versions(system_python)
    command = offline.launch("setup", PYTHON=system_python)
    if is_supported:
        venv_python = command.ends().splitlines()[-1]
        installed = installed_versions(venv_python)
        assert installed["torch"] == version
        assert installed["deepspeed"] == "1"
        assert "liger" not in installed
    else:
        command.is_refused("torch 2.9.1", "never replaced")
        assert not (offline.folder / ".venv").exists()
    assert installed_versions(system_python) == before


@pytest.mark.slow
def test_prefetch_on_a_bare_python_lets_training_go_offline(checkout, tmp_path):
    for name in ("pyproject.toml", "constraints.txt", "train.py", "model_setup.py", "data.py", "checkpoint.py"):
        shutil.copy(ROOT / name, checkout.folder)
    shutil.copytree(ROOT / "recipes", checkout.folder / "recipes")
    shutil.copytree(ROOT / "ds_configs", checkout.folder / "ds_configs")
    checkout.environment |= {"HF_HOME": tmp_path / "hub", "HF_HUB_CACHE": None}
    bare_python, _ = make_python(tmp_path / "bare")
    assert "quickstart/held_out.jsonl" in checkout.launch("prefetch", PYTHON=bare_python).ends()
    assert "torch" not in installed_versions(checkout.folder / ".venv-prefetch/bin/python")
    assert [path.name for path in tmp_path.glob("hub/hub/*/snapshots/*/**/*.safetensors")] == ["model.safetensors"]
    assert not list(tmp_path.glob("hub/**/*.onnx"))
    arguments = ("--max_steps=1", "--global_batch_size=1", "--show_answers=0", "--eval_strategy=no")
    assert "Saved the adapter" in checkout.launch("start", *arguments, HF_HUB_OFFLINE=1).ends()


def test_prefetch_lets_a_users_own_settings_through_and_names_what_is_missing(checkout, models):
    harness.write_rows(checkout.folder / "rows.jsonl", harness.conversations(2))
    (checkout.folder / "job.yaml").write_text(f"model_name_or_path: {models()}\ndataset: rows.jsonl\nmine: [a, b]\n")
    checkout.environment["HF_HUB_OFFLINE"] = 1
    output = checkout.launch("prefetch", "job.yaml", "--smoothing", "0.1").ends()
    assert "mine, smoothing" in output
    assert "rows.jsonl" in output
    checkout.launch("prefetch", "job.yaml", "--dataset=row.jsonl").is_refused("Did you mean rows.jsonl?")
    checkout.launch("prefetch", "job.yaml", "--model_name_or_path=no/such").is_refused("no/such", "cannot be fetched")


@pytest.mark.slow
def test_the_dockerfiles_steps_keep_torch_and_leave_a_python_that_runs_copied_root_files(tmp_path, models):
    """Needs no Docker. A virtual environment with this Python's packages and an old torchao acts as the base image."""
    python, packages = make_python(tmp_path / "image")
    (packages / "image.pth").write_text("\n".join(site.getsitepackages()))
    zipfile.ZipFile(write_wheel(tmp_path, "torchao", "0.15.0")).extractall(packages)
    before = installed_versions(python)

    # The build context holds what .dockerignore lets through.
    context = tmp_path / "context"
    context.mkdir()
    for name in re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M):
        copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
        copy(ROOT / name, context / name)
    dockerfile = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    environment = os.environ | {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}
    for step in re.findall(r"^RUN (.+)", dockerfile, re.M):
        subprocess.run(step, shell=True, check=True, cwd=context, env=environment)

    after = installed_versions(python)
    assert "torchao" not in after
    assert after["torch"] == before["torch"]
    assert after["torchvision"] == before["torchvision"]
    assert not list(packages.glob("torch*"))
    assert not (packages / "train.py").exists()
    shutil.rmtree(context)

    project = Project(tmp_path / "copies")
    shutil.copytree(packages / "zeroloop" / "project", project.folder, dirs_exist_ok=True)
    rows = harness.write_rows(tmp_path / "rows.jsonl", harness.conversations(4))
    arguments = harness.flags(model_name_or_path=models(), dataset=rows, max_steps=2, output_dir="out", num_gpus=2)
    try:
        assert "2 x CPU" in project.launch("start", *arguments, PYTHON=python, PYTHONPATH=None).ends()
    finally:
        project.kill_everything()
    assert harness.final_weights(project.folder / "out")
    assert not (project.folder / ".venv").exists()
