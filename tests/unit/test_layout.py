"""Imports go one way, and the root files use only what the package promises to keep."""

import ast
import importlib
import subprocess
import sys

import pytest
from support.harness import ROOT
from support.imports import package_names

MAY_USE = {"config": set(), "rows": {"config"}, "compute": {"config"}, "run": {"config"}}


@pytest.mark.parametrize("folder", MAY_USE)
def test_imports_go_one_way(folder):
    used = {name.split(".")[1] for path in (ROOT / "zeroloop" / folder).rglob("*.py") for name in package_names(path)}
    assert used - {folder} == MAY_USE[folder]


@pytest.mark.parametrize("name", ["train.py", "model_setup.py", "data.py", "checkpoint.py"])
def test_root_files_use_only_exported_names(name):
    used = {tuple(each.split(".")[1:]) for each in package_names(ROOT / name)}
    for node in ast.walk(ast.parse((ROOT / name).read_text())):
        if isinstance(node, ast.Attribute) and (getattr(node.value, "id", None),) in used:
            used.add((node.value.id, node.attr))
    for folder, *rest in used:
        assert folder in MAY_USE
        assert not rest or ".".join(rest) in importlib.import_module(f"zeroloop.{folder}").__all__


def test_the_package_and_its_config_import_no_torch():
    code = (
        "import sys, zeroloop; assert 'zeroloop.config' not in sys.modules; import zeroloop.config; print(*sys.modules)"
    )
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
