"""The wheel, installed outside the checkout in a Python that borrows this one's other packages."""

import os
import site
import subprocess
import sys
import venv
import zipfile

import pytest
from harness import ROOT, conversations, flags, logged, write_rows

pytestmark = pytest.mark.slow


def test_an_installed_wheel_trains_and_its_copy_trains_with_edits(tmp_path, models):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def call(*command, folder=tmp_path):
        done = subprocess.run(list(map(str, command)), cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("zeroloop-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name.split("/")[0] for name in archive.namelist() if ".dist-info/" not in name} == {"zeroloop"}
    venv.create(tmp_path / "env")
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/zeroloop"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel)
    (next(tmp_path.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    rows = write_rows(tmp_path / "rows.jsonl", conversations(4))
    job = flags(model_name_or_path=models(), dataset=rows, max_steps=1, output_dir="run", token_cache_dir=tmp_path)
    call(command, "train", *job)
    call(command, "init", "copy")
    copy = tmp_path / "copy"
    for name in ("launch.sh", "hostfile.example", "ds_configs/zero3.json", "recipes/quickstart/train.jsonl"):
        assert (copy / name).read_bytes() == (ROOT / name).read_bytes()
    script = copy / "train.py"
    script.write_text(script.read_text().replace("-output.log_probs.sum()", "-2 * output.log_probs.sum()"))
    call(command, "train", *job, folder=copy)
    assert logged(copy / "run") == pytest.approx([2 * logged(tmp_path / "run")[0]], rel=1e-4)
