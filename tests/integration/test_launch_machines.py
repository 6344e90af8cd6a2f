"""Other machines: drivers that torch cannot use, limited cores, late nodes, torchrun's restarts and failing ranks."""

import os
import platform
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
import torch
from packaging.requirements import Requirement
from support.launch import ROOT, Project
from support.runs import Job, at_step, die, patch

import model_setup
import train
from zeroloop.config import UserError
from zeroloop.distributed import cores, device, network
from zeroloop.distributed.elastic import agree_on_attempt
from zeroloop.distributed.lost_rank import LOST_RANK
from zeroloop.run import identity
from zeroloop.tools.launch import install
from zeroloop.tools.launch.deepspeed_launcher import rank_exit_status
from zeroloop.tools.launch.outcome import NodeReport, decide_outcome, hang_timeout
from zeroloop.tools.launch.ranks import LocalRanks

BROKEN_DRIVER = "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18"


@pytest.fixture
def job(tmp_path, models):
    return Job(tmp_path, models(), max_steps=2)


# Drivers


def gpu(driver, capability):
    return f"case $1 in -L) echo 'GPU 0: A (UUID: GPU-a)';; *driver*) echo {driver};; *) echo {capability};; esac"


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Call it with a script. Nothing hides the GPUs, and nobody has asked for the CPU."""
    machine = Project(tmp_path / "machine")
    monkeypatch.setenv("PATH", machine.environment["PATH"])
    monkeypatch.delenv("DS_ACCELERATOR")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    return lambda script: machine.program("nvidia-smi", script)


@pytest.fixture
def pins_installed(tmp_path, monkeypatch):
    """Runs the installer as for a Python without torch, and returns the constraints that it would give to pip."""
    calls = []
    monkeypatch.setattr(install, "inspect_python", lambda *_: install.InstalledPackages({}, ["torch"], []))
    monkeypatch.setattr(install, "create_venv", lambda venv, **_: venv.mkdir())
    monkeypatch.setattr(install, "pip_install", lambda venv, arguments, constraints: calls.append(constraints))

    def run():
        install.install(ROOT, tmp_path / "venv", *install.read_requirements(ROOT, "start"))
        return [line for line in calls[0] if line.startswith("torch")]

    return run


@pytest.mark.parametrize(
    ("script", "cuda"),
    [(gpu("580.65.06", 9.0), 13), (gpu("535.1", 8.6), 12), (gpu("580.1", 7.0), 12)],
    ids=["new", "old driver", "old GPU"],
)
def test_the_installer_takes_the_build_that_the_driver_and_gpu_can_run(
    nvidia_smi, pins_installed, capsys, script, cuda
):
    nvidia_smi(script)
    default = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if line.startswith("torch")]
    assert pins_installed() == (default if cuda == 13 else ["torch==2.10.0", "torchvision==0.25.0"])
    assert ("CUDA 12 build" in capsys.readouterr().err) == (cuda == 12)


@pytest.mark.parametrize(
    ("script", "phrase"),
    [(gpu("470.57", "unknown"), "version 470"), (gpu("550.1", 6.1), "capability 6.1"), (BROKEN_DRIVER, "mismatch")],
    ids=["old driver", "old GPU", "broken driver"],
)
def test_nothing_is_installed_for_a_gpu_that_no_build_can_use(
    nvidia_smi, pins_installed, tmp_path, capsys, monkeypatch, script, phrase
):
    nvidia_smi(script)
    with pytest.raises(SystemExit, match="2"):
        pins_installed()
    assert phrase in capsys.readouterr().err
    assert not (tmp_path / "venv").exists()
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    assert pins_installed()


def test_train_py_does_not_fall_back_to_the_cpu(job, nvidia_smi, monkeypatch):
    nvidia_smi(gpu("535.183.01", 8.0))
    error = job.refused()
    assert "version 535" in error
    assert "pip install torch==2.10.0" in error

    nvidia_smi(BROKEN_DRIVER)
    with pytest.raises(UserError, match="version mismatch"):
        device.choose_device(0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert device.choose_device(0).type == "cpu"
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    nvidia_smi("echo No devices were found; exit 6")
    assert device.choose_device(0).type == "cpu"


def test_a_gpu_that_torch_has_no_kernels_for_is_refused(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: [(7, 0), (12, 1)][index])
    device.check_torch_has_kernels_for(1)
    with pytest.raises(UserError, match=r"capability 7\.0.*CUDA 12 build"):
        device.check_torch_has_kernels_for(0)


@pytest.mark.parametrize("python_version", ["3.10", "3.11", "3.14"])
def test_each_python_gets_one_pin_for_each_package(python_version):
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if line and not line.startswith("#")]
    names = [pin.name for pin in pins if not pin.marker or pin.marker.evaluate({"python_version": python_version})]
    assert sorted(names) == sorted({pin.name for pin in pins})


# Cores and interfaces


@pytest.mark.parametrize(
    ("files", "slurm", "affinity", "threads"),
    [
        ({}, "", 128, 32),
        ({}, "", 12, 6),
        ({}, "16", 128, 8),
        ({"cpu.max": "800000 100000\n"}, "", 128, 4),
        ({"cpu.max": "max 100000\n"}, "", 128, 32),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, "", 128, 1),
    ],
)
def test_two_ranks_share_only_the_cores_that_they_may_use(tmp_path, monkeypatch, files, slurm, affinity, threads):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(affinity), raising=False)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", slurm)
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert LocalRanks(0, 2, 2, "127.0.0.1", "1").node_variables()["OMP_NUM_THREADS"] == str(threads)


def test_nccl_gets_the_interface_unless_its_config_names_one(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"NCCL_CONF_FILE": str(tmp_path / "nccl.conf")})
    network.bind_nccl_to("127.0.0.1")
    assert os.environ.pop("NCCL_SOCKET_IFNAME") == f"={socket.if_indextoname(1)}"
    (tmp_path / "nccl.conf").write_text("NCCL_SOCKET_IFNAME=ib0\n")
    network.bind_nccl_to("127.0.0.1")
    assert "NCCL_SOCKET_IFNAME" not in os.environ


# Waiting


@pytest.mark.slow
def test_a_download_outlasts_ddp_timeout_which_reaches_deepspeeds_own_group(job):
    def late_download(original, *arguments):
        time.sleep(4)
        print("the download is done")
        return original(*arguments)

    def stall_in_step_2(original, engine, step, *arguments):
        if step == 2:
            print("step 1 is done")
            time.sleep(600)  # the first rank's timeout ends it
        return original(engine, step, *arguments)

    hooks = patch(identity, "weight_files", late_download, ranks=[1]), patch(train, "train_step", stall_in_step_2, [1])
    outcome = job.start(*hooks, ranks=2, ddp_timeout=3)
    assert outcome.output.index("the download is done") < outcome.output.index("step 1 is done")
    assert outcome.statuses == [1, 1]
    assert "Timed out waiting 3000ms" in outcome.output


def test_the_supervisor_waits_hours_for_ranks_that_have_met_and_are_downloading():
    assert hang_timeout({"phase": "starting", "nodes": [{"host": "a"}, {"host": "b"}]}) == 6 * 60 * 60


def test_ranks_agree_on_each_of_torchruns_attempts_whatever_the_last_one_left():
    store = torch.distributed.HashStore()
    store.set("zeroloop/attempts/question/2", "of a rank that died before it was answered")
    attempts = []
    for order in ([0, 1, 2], [2, 1, 0], [0, 2, 1]):
        with ThreadPoolExecutor(3) as pool:
            names = set(pool.map(lambda rank: agree_on_attempt(store, rank, 3, timedelta(minutes=1)), order))
        assert len(names) == 1
        attempts += names
    assert len(set(attempts)) == 3


# One rank fails


def test_one_ranks_exception_is_the_only_traceback_though_nodes_count_restarts_differently(job):
    def count_restarts(rank):
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank)

    def bug(*_):
        raise KeyError("https://me:a-password@host")

    outcome = job.start(count_restarts, patch(model_setup, "build_optimizer", bug, ranks=[1]), ranks=2)
    assert outcome.statuses == [1, 1]
    assert outcome.output.count("Traceback") == 1
    assert outcome.output.endswith(f"error: KeyError: 'https://***@host' (rank 1, on {socket.gethostname()})\n")
    assert "a-password" not in outcome.output + job.read("status.json")["message"]


def test_a_killed_rank_leaves_one_line_from_the_other(job):
    outcome = job.start(at_step(1, die, ranks=[1]), ranks=2)
    assert outcome.statuses == [1, -9]
    assert "Traceback" not in outcome.output
    assert outcome.output.count("error: Another rank has died") == 1
    assert job.read("status.json")["state"] == "running"


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ((LOST_RANK, 1), ("", -11), "A rank on b was ended by signal 11."),
        ((LOST_RANK, 1), ("KeyError: 1", 1), "A rank on b died: KeyError: 1."),
        (
            ("KeyError: 1 (rank 1, on b)", 1),
            ("KeyError: 1 (rank 1, on b)", 1),
            "A rank died: KeyError: 1 (rank 1, on b).",
        ),
    ],
)
def test_the_supervisor_names_the_cause_and_not_the_ranks_that_followed(first, second, message):
    reports = []
    for name, (error, exit_status) in {"a": first, "b": second}.items():
        status = {"state": "running", "phase": "ended", "message": error}
        reports.append(NodeReport(name, name, status, [exit_status], False, False, lost_reason=None))
    assert decide_outcome(reports, has_started_before=True).message == message


@pytest.mark.parametrize("status", [0, 2, -9, -11])
def test_a_ranks_exit_status_is_recovered_from_that_of_deepspeeds_launcher(status):
    launcher = subprocess.run([sys.executable, "-S", "-c", f"raise SystemExit({status})"])
    assert rank_exit_status(launcher.returncode) == status
