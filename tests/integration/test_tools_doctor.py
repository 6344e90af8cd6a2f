"""`zeroloop doctor`, on one node and on several."""

import os
import signal
import subprocess
import sys
import time
from types import ModuleType

import pytest
from support.cli import refused, zeroloop
from support.harness import ROOT, fork
from support.launch import free_port

from zeroloop.tools import checks, cli, doctor


def assert_failed(outcome, *phrases):
    """It exits with status 1 and no traceback, and each phrase comes after the first FAIL."""
    assert set(outcome.statuses) == {1}, outcome.output
    assert "Traceback" not in outcome.output, outcome.output
    _, _, failures = outcome.output.partition("FAIL")
    assert all(phrase in failures for phrase in phrases), outcome.output


def test_a_healthy_machine_passes_every_check(tmp_path):
    output = zeroloop(tmp_path, "doctor").succeeded().output
    for name in ("Python", "torch", "deepspeed", "matmul", "attention", "engine step"):
        assert f"ok   {name} " in output
    assert "warn GPU" in output
    assert "all-reduce" not in output
    assert not list(tmp_path.iterdir())


def test_two_nodes_with_the_variables_time_an_all_reduce():
    def run_node(node_rank):
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            del os.environ[name]
        os.environ.update(NNODES="2", NODE_RANK=str(node_rank))
        cli.main(["doctor"])

    output = fork(run_node, 2).succeeded().output
    assert output.count("ranks: 2, nodes: 2") == output.count("ok   all-reduce") == 2


def test_it_runs_when_torch_cannot_be_imported(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudart.so: cannot open shared object file')")
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    command = [sys.executable, "-m", "zeroloop", "doctor"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert not result.stderr
    for phrase in ("FAIL torch", "libcudart", "ok   host memory"):
        assert phrase in result.stdout


def run_patched(folder, target, name, value, *arguments):
    """Run doctor in a child process in which `target.name` is `value`."""
    return zeroloop(folder, "doctor", *arguments, before=lambda: setattr(target, name, value))


@pytest.mark.parametrize("xxhash", [None, ModuleType("xxhash")], ids=["missing", "empty"])
def test_a_broken_xxhash_is_named(tmp_path, xxhash):
    outcome = zeroloop(tmp_path, "doctor", before=lambda: sys.modules.update(xxhash=xxhash))
    assert_failed(outcome, "pip install --force-reinstall xxhash")


def test_package_failures_name_their_fix(tmp_path):
    outcome = zeroloop(tmp_path, "doctor", before=lambda: sys.modules.update(deepspeed=None))
    assert_failed(outcome, "deepspeed", "pip install")

    def reject_old_torchao(*_, **__):
        raise ImportError("Found an incompatible version of torchao.")

    outcome = run_patched(tmp_path, sys.modules["peft"], "get_peft_model", reject_old_torchao)
    assert_failed(outcome, "pip uninstall torchao")

    if checks.is_installed("zeroloop"):  # the supported ranges come from its metadata
        outcome = run_patched(tmp_path, sys.modules["deepspeed"], "__version__", "0.16.4")
        assert_failed(outcome, "deepspeed", "0.16.4", ">=0.20.3")


def test_gpu_failures_name_their_cause(tmp_path):
    outcome = run_patched(tmp_path, doctor, "visible_gpus", lambda: ["0"])
    assert_failed(outcome, "nvidia-smi shows 1", "sees none")
    outcome = run_patched(tmp_path, doctor, "visible_gpus", lambda: ["0"], "--num_gpus", 8)
    assert_failed(outcome, "Duplicate GPU")


def test_a_rank_that_is_killed_or_hangs_is_reported(tmp_path):
    outcome = run_patched(tmp_path, checks, "check_packages", lambda: signal.raise_signal(signal.SIGKILL))
    assert_failed(outcome, "signal 9")
    outcome = run_patched(tmp_path, checks, "check_packages", lambda: time.sleep(60), "--timeout", 1)
    assert_failed(outcome, "within 1 s")


def test_a_missing_hostfile_is_refused(tmp_path):
    refused(zeroloop(tmp_path, "doctor", "--hostfile", "missing"), "hostfile")


def test_a_node_that_never_connects_is_reported(tmp_path):
    variables = {"NNODES": "2", "NODE_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    outcome = zeroloop(tmp_path, "doctor", "--timeout", 1, before=lambda: os.environ.update(variables))
    assert_failed(outcome, "--network host")


def run_with_fake_ssh(folder, ssh_script):
    """Run doctor on two nodes of unequal size. The second is reached by `ssh_script`, in the place of ssh."""
    (folder / "hosts").write_text("127.0.0.1 slots=1\nsecond slots=2\n")
    (folder / "ssh").write_text(f"#!/bin/bash\n{ssh_script}\n")
    (folder / "ssh").chmod(0o755)
    variables = {"PATH": f"{folder}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT), "MASTER_PORT": str(free_port())}
    return zeroloop(folder, "doctor", "--hostfile", "hosts", before=lambda: os.environ.update(variables))


def test_a_node_that_refuses_ssh_is_named(tmp_path):
    outcome = run_with_fake_ssh(tmp_path, "echo Permission denied >&2; exit 255")
    assert_failed(outcome, "second", "Permission denied", "without a password")


def test_nodes_get_the_variables_that_a_run_would_give_them_but_no_secret(tmp_path):
    (tmp_path / ".deepspeed_env").write_text("NCCL_SOCKET_IFNAME=fast0\nOWN=1\nHF_TOKEN=a-long-secret\n")
    outcome = run_with_fake_ssh(tmp_path, 'echo "$@" > ssh_arguments; exit 255')
    assert_failed(outcome, "second")
    ssh_arguments = (tmp_path / "ssh_arguments").read_text()
    assert "NCCL_SOCKET_IFNAME=fast0" in ssh_arguments
    assert "OWN=1" in ssh_arguments
    assert "a-long-secret" not in ssh_arguments


@pytest.mark.slow
def test_a_hostfile_has_each_node_checked(tmp_path):
    # This ssh runs its last argument on this machine, in an empty environment.
    output = run_with_fake_ssh(tmp_path, 'exec env -i bash -c "${@: -1}"').succeeded().output
    assert output.count("ranks: 3, nodes: 2") == output.count("ok   engine step") == 2
