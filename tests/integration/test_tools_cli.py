import subprocess
import sys

import huggingface_hub
import pytest
from support.cli import refused, zeroloop
from support.harness import ROOT, conversations, flags, logged, run_train, write_rows

from zeroloop.tools.cli import COMMANDS


def test_python_m_lists_the_commands_without_importing_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "zeroloop"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0 and all(f"\n  {name} " in done.stdout for name in COMMANDS)
    assert "torch" not in done.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help_and_refuses_a_wrong_flag(tmp_path, command):
    assert "usage: " in zeroloop(tmp_path, command, "--help").succeeded().output
    refused(zeroloop(tmp_path, command, "--seed=x"))
    assert not list(tmp_path.iterdir())


def test_a_mistyped_command_gets_the_nearest(tmp_path):
    refused(zeroloop(tmp_path, "trian"), "Did you mean train?")


def test_prefetch_is_reached(tmp_path, models):
    job = flags(model_name_or_path=models(), dataset=write_rows(tmp_path / "rows.jsonl", conversations(1)))
    assert "rows.jsonl" in zeroloop(tmp_path, "prefetch", *job).succeeded().output


def test_a_download_that_times_out_without_a_word_is_a_message(tmp_path):
    def stall(*_, **__):
        raise TimeoutError

    stalling = lambda: setattr(huggingface_hub, "snapshot_download", stall)  # noqa: E731
    refused(zeroloop(tmp_path, "prefetch", before=stalling), "cannot be fetched: TimeoutError")


def test_init_copies_the_project_and_overwrites_nothing(tmp_path):
    for _ in range(2):
        output = zeroloop(tmp_path, "init", "my copy").succeeded().output
        assert str(ROOT) in output and sys.executable in output
    copy = tmp_path / "my copy"
    for name in ("train.py", "checkpoint.py", "launch.sh", "hostfile.example", "recipes/quickstart/train.jsonl"):
        assert (copy / name).read_bytes() == (ROOT / name).read_bytes()
    (copy / "data.py").write_text("mine")
    (copy / "ds_configs/zero3.json").unlink()
    refused(zeroloop(tmp_path, "init", copy), "data.py")
    assert (copy / "data.py").read_text() == "mine" and not (copy / "ds_configs/zero3.json").exists()
    refused(zeroloop(tmp_path, "init", copy / "data.py"), "Choose another folder")


def test_train_is_train_py_and_prefers_the_edited_copy_in_the_working_folder(tmp_path, models):
    settings = {"model_name_or_path": models(), "dataset": write_rows(tmp_path / "rows.jsonl", conversations(4))}
    settings |= {"max_steps": 1, "token_cache_dir": tmp_path / "cache"}
    run_train(tmp_path, output_dir="script", **settings).succeeded()
    zeroloop(tmp_path, "train", *flags(output_dir="command", **settings)).succeeded()
    assert logged(tmp_path / "command") == logged(tmp_path / "script")

    zeroloop(tmp_path, "init", ".").succeeded()
    script = tmp_path / "train.py"
    script.write_text(script.read_text().replace("-output.log_probs.sum()", "-2 * output.log_probs.sum()"))
    arguments = flags(output_dir="edited", **settings)
    zeroloop(tmp_path, "train", *arguments, before=lambda: sys.modules.pop("train")).succeeded()
    assert logged(tmp_path / "edited") == pytest.approx([2 * logged(tmp_path / "script")[0]], rel=1e-4)
