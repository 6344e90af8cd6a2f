"""The `zeroloop` command itself, and its `prefetch`, `init` and `train`."""

import subprocess
import sys

import huggingface_hub
import pytest
from support.cli import double_the_loss, forget_train_py, refused, zeroloop
from support.harness import ROOT, conversations, flags, logged, run_train, write_rows

from zeroloop.tools.cli import COMMANDS


def test_python_m_lists_the_commands_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "zeroloop"]  # importtime lists every import on stderr
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0
    for name in COMMANDS:
        assert f"\n  {name} " in result.stdout
    assert "torch" not in result.stderr


@pytest.mark.parametrize("module", ["prefetch", "doctor"])
def test_commands_that_must_run_without_torch_do_not_import_it(module):
    code = f"import sys, zeroloop.tools.{module}; print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help_and_refuses_a_wrong_flag(tmp_path, command):
    assert "usage: " in zeroloop(tmp_path, command, "--help").succeeded().output
    refused(zeroloop(tmp_path, command, "--seed=x"))
    assert not list(tmp_path.iterdir())


def test_a_mistyped_command_gets_a_suggestion(tmp_path):
    refused(zeroloop(tmp_path, "trian"), "Did you mean train?")


def test_prefetch_finds_a_local_model_and_dataset(tmp_path, models):
    dataset = write_rows(tmp_path / "rows.jsonl", conversations(1))
    outcome = zeroloop(tmp_path, "prefetch", *flags(model_name_or_path=models(), dataset=dataset))
    assert "rows.jsonl" in outcome.succeeded().output


def test_a_download_error_without_a_message_is_named_by_its_type(tmp_path):
    def time_out(*_, **__):
        raise TimeoutError

    outcome = zeroloop(tmp_path, "prefetch", before=lambda: setattr(huggingface_hub, "hf_hub_download", time_out))
    refused(outcome, "cannot be fetched: TimeoutError")


def test_init_copies_the_project_and_overwrites_nothing(tmp_path):
    for _ in range(2):  # an unchanged copy is no conflict
        output = zeroloop(tmp_path, "init", "my copy").succeeded().output
        assert str(ROOT) in output
        assert sys.executable in output
    copy = tmp_path / "my copy"
    for name in ("train.py", "checkpoint.py", "launch.sh", "hostfile.example", "recipes/quickstart/train.jsonl"):
        assert (copy / name).read_bytes() == (ROOT / name).read_bytes()

    (copy / "data.py").write_text("mine")
    (copy / "ds_configs/zero3.json").unlink()
    refused(zeroloop(tmp_path, "init", copy), "data.py")
    assert (copy / "data.py").read_text() == "mine"
    assert not (copy / "ds_configs/zero3.json").exists()

    refused(zeroloop(tmp_path, "init", copy / "data.py"), "Choose another folder")


def test_train_runs_train_py_and_prefers_the_edited_copy_in_the_working_folder(tmp_path, models):
    settings = {
        "model_name_or_path": models(),
        "dataset": write_rows(tmp_path / "rows.jsonl", conversations(4)),
        "max_steps": 1,
        "token_cache_dir": tmp_path / "cache",
    }
    run_train(tmp_path, output_dir="script", **settings).succeeded()
    script_losses = logged(tmp_path / "script")
    zeroloop(tmp_path, "train", *flags(output_dir="command", **settings)).succeeded()
    assert logged(tmp_path / "command") == script_losses

    zeroloop(tmp_path, "init", ".").succeeded()
    double_the_loss(tmp_path / "train.py")
    zeroloop(tmp_path, "train", *flags(output_dir="edited", **settings), before=forget_train_py).succeeded()
    assert logged(tmp_path / "edited") == pytest.approx([2 * script_losses[0]], rel=1e-4)
