import os
import signal
import socket
import subprocess
import sys
import time

import pytest
from support.cli import refused, zeroloop
from support.harness import ROOT, fork

from zeroloop.tools import checks, cli, doctor


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return str(free.getsockname()[1])


def failed(outcome, *words):
    assert set(outcome.statuses) == {1} and "Traceback" not in outcome.output, outcome.output
    assert all(word in outcome.output.partition("FAIL")[2] for word in words), outcome.output


def test_a_sound_machine_passes_every_check(tmp_path):
    output = zeroloop(tmp_path, "doctor").succeeded().output
    for name in ("Python", "torch", "deepspeed", "matrix product", "attention", "engine step"):
        assert f"ok   {name} " in output
    assert "warn GPU" in output and "all-reduce" not in output and not list(tmp_path.iterdir())


def test_two_nodes_with_the_variables_time_an_all_reduce():
    def node(rank):
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            del os.environ[name]
        os.environ.update(NNODES="2", NODE_RANK=str(rank))
        cli.main(["doctor"])

    output = fork(node, 2).succeeded().output
    assert output.count("ranks: 2, nodes: 2") == output.count("ok   all-reduce") == 2


def test_it_runs_when_torch_cannot_be_imported(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudart.so: cannot open shared object file')")
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    done = subprocess.run([sys.executable, "-m", "zeroloop", "doctor"], env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and not done.stderr
    assert "FAIL torch" in done.stdout and "libcudart" in done.stdout and "ok   host memory" in done.stdout


def test_failures_name_their_cure(tmp_path):
    def with_patch(target, name, value, *arguments):
        return zeroloop(tmp_path, "doctor", *arguments, before=lambda: setattr(target, name, value))

    def old_torchao(*_, **__):
        raise ImportError("Found an incompatible version of torchao.")

    failed(zeroloop(tmp_path, "doctor", before=lambda: sys.modules.update(deepspeed=None)), "deepspeed", "pip install")
    failed(with_patch(sys.modules["peft"], "get_peft_model", old_torchao), "pip uninstall torchao")
    if checks.is_installed("zeroloop"):  # its metadata holds the ranges
        failed(with_patch(sys.modules["deepspeed"], "__version__", "0.16.4"), "deepspeed", "0.16.4", ">=0.20.3")
    failed(with_patch(doctor, "visible_gpus", lambda: ["0"]), "nvidia-smi shows 1", "sees none")
    failed(with_patch(doctor, "visible_gpus", lambda: ["0"], "--num_gpus", 8), "Duplicate GPU")
    failed(with_patch(checks, "check_packages", lambda: signal.raise_signal(signal.SIGKILL)), "signal 9")
    failed(with_patch(checks, "check_packages", lambda: time.sleep(60), "--timeout", 1), "within 1 s")
    refused(zeroloop(tmp_path, "doctor", "--hostfile", "missing"), "hostfile")


def test_a_node_that_never_comes_is_reported(tmp_path):
    alone = {"NNODES": "2", "NODE_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    failed(zeroloop(tmp_path, "doctor", "--timeout", 1, before=lambda: os.environ.update(alone)), "--network host")


def with_ssh(folder, script):
    """Two nodes of unequal size, the second behind a stand-in for ssh."""
    (folder / "hosts").write_text("127.0.0.1 slots=1\nsecond slots=2\n")
    (folder / "ssh").write_text(f"#!/bin/bash\n{script}\n")
    (folder / "ssh").chmod(0o755)
    changes = {"PATH": f"{folder}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT), "MASTER_PORT": free_port()}
    return zeroloop(folder, "doctor", "--hostfile", "hosts", before=lambda: os.environ.update(changes))


def test_a_node_that_refuses_ssh_is_named(tmp_path):
    failed(
        with_ssh(tmp_path, "echo Permission denied >&2; exit 255"), "second", "Permission denied", "without a password"
    )


def test_nodes_get_the_variables_that_a_run_would_give_them_but_no_secret(tmp_path):
    (tmp_path / ".deepspeed_env").write_text("NCCL_SOCKET_IFNAME=fast0\nOWN=1\nHF_TOKEN=a-long-secret\n")
    failed(with_ssh(tmp_path, 'echo "$@" > asked; exit 255'), "second")
    asked = (tmp_path / "asked").read_text()
    assert "NCCL_SOCKET_IFNAME=fast0" in asked and "OWN=1" in asked and "a-long-secret" not in asked


@pytest.mark.slow
def test_a_hostfile_has_each_node_checked(tmp_path):
    output = with_ssh(tmp_path, 'exec env -i bash -c "${@: -1}"').succeeded().output
    assert output.count("ranks: 3, nodes: 2") == output.count("ok   engine step") == 2
