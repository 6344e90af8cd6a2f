"""Imports go one way, and only one folder touches DeepSpeed's private parts."""

import ast
import graphlib
import inspect
import re
import subprocess
import sys

import deepspeed
import pytest
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from support.harness import ROOT

PACKAGE = ROOT / "zeroloop"
ROOT_FILES = [ROOT / name for name in ("train.py", "model_setup.py", "data.py", "checkpoint.py")]
SOURCES = sorted(PACKAGE.rglob("*.py"))

# A folder may import only the folders before it.
LAYERS = [
    "config",
    "distributed",
    "ds_internals",
    "checkpointing",
    "dataset",
    "model",
    "memory",
    "fast",
    "metrics",
    "run",
    "tools",
    "compat",
]


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path) for path in SOURCES}


def imported_names(path):
    """Every dotted name that the file imports, inside functions and `if TYPE_CHECKING` too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def imported_modules(path):
    names = [name for name in imported_names(path) if name.startswith("zeroloop.")]
    return {name if name in MODULES else name.rpartition(".")[0] for name in names}


def imported_folders(paths):
    return {module.split(".")[1] for path in paths for module in imported_modules(path)}


@pytest.mark.parametrize("folder", LAYERS)
def test_a_folder_imports_only_those_before_it(folder):
    sources = list((PACKAGE / folder).rglob("*.py"))
    assert sources
    assert imported_folders(sources) <= set(LAYERS[: LAYERS.index(folder) + 1])


def test_every_folder_has_a_place_in_that_order():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS)


def test_no_modules_import_each_other_in_a_cycle():
    graph = {module_name(path): imported_modules(path) - {module_name(path)} for path in SOURCES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == MODULES


def test_only_train_py_and_the_released_names_import_fast():
    others = [path for path in SOURCES if not {"fast", "compat"} & set(path.relative_to(PACKAGE).parts)]
    assert "fast" not in imported_folders([*others, *ROOT_FILES[1:]])


def test_the_root_files_use_no_released_alias():
    assert not imported_folders(ROOT_FILES) & {"compat", "compute", "rows"}


def test_the_package_and_its_config_import_no_torch():
    code = (
        "import sys, zeroloop; assert 'zeroloop.config' not in sys.modules; import zeroloop.config; print(*sys.modules)"
    )
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()


# What DeepSpeed documents, its per-node launcher, and the classes behind the documented parts of its config.
PUBLIC_IMPORTS = {
    "deepspeed",
    "deepspeed.DeepSpeedEngine",
    "deepspeed.accelerator.get_accelerator",
    "deepspeed.constants.default_pg_timeout",
    "deepspeed.launcher.launch",
    "deepspeed.runtime.config.DeepSpeedConfig",
    "deepspeed.runtime.config.DeepSpeedConfigError",
    "deepspeed.runtime.lr_schedules",
    "deepspeed.utils.set_z3_leaf_modules",
}
PUBLIC_MEMBERS = {
    "deepspeed": {"initialize", "init_distributed", "zero", "DeepSpeedEngine", "__version__"},
    "engine": {
        "backward",
        "step",
        "train",
        "eval",
        "module",
        "optimizer",
        "basic_optimizer",
        "save_checkpoint",
        "load_checkpoint",
        "set_gradient_accumulation_boundary",
        "was_step_applied",
        "get_global_grad_norm",
    },
    "engine.optimizer": {"param_groups"},
}
SHARDING_ATTRIBUTES = re.compile(r"ds_(id|shape|numel|tensor|status)|_hp_\w+|_z3_\w+")


def private_attributes():
    """The underscored attributes of the engine and its optimizers, under whichever variable they may be reached."""
    classes = (deepspeed.DeepSpeedEngine, BF16_Optimizer, DeepSpeedZeroOptimizer, DeepSpeedZeroOptimizer_Stage3)
    source = "".join(inspect.getsource(cls) for cls in classes)
    return set(re.findall(r"(?:self\.|def )(_[a-z]\w+)", source)) - {"_modules", "_parameters"}


def private_accesses(source, private):
    """Each place where the code reads a private part of DeepSpeed, or assigns to any part."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom | ast.Import):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [prefix + alias.name for alias in node.names]
            yield from (name for name in names if name.split(".")[0] == "deepspeed" and name not in PUBLIC_IMPORTS)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):  # as for getattr or import_module
            if SHARDING_ATTRIBUTES.fullmatch(node.value) or re.fullmatch(r"deepspeed\.(runtime|comm)\S*", node.value):
                yield node.value
        elif isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value).removeprefix("self.")
            is_public = node.attr in PUBLIC_MEMBERS.get(owner, {node.attr})
            is_patch = owner in PUBLIC_MEMBERS and not isinstance(node.ctx, ast.Load)
            is_private = owner != "self" and (node.attr in private or SHARDING_ATTRIBUTES.fullmatch(node.attr))
            if is_patch or is_private or not is_public:
                yield ast.unparse(node)


def test_only_ds_internals_touches_deepspeeds_private_parts():
    private = private_attributes()
    outside = [path for path in (*SOURCES, *ROOT_FILES) if path.parent.name != "ds_internals"]
    found = {str(path.relative_to(ROOT)): list(private_accesses(path.read_text(), private)) for path in outside}
    assert {path: accesses for path, accesses in found.items() if accesses} == {}


@pytest.mark.parametrize(
    "code",
    [
        "engine.step = faster_step",
        "engine.optimizer.bf16_groups",
        "wrapper._link_all_hp_params()",
        "getattr(parameter, 'ds_shape', None)",
        "deepspeed.comm.comm.cdb",
        "from deepspeed.runtime.zero import stage3",
        "importlib.import_module('deepspeed.comm.torch')",
    ],
)
def test_that_check_finds_each_kind_of_access(code):
    assert list(private_accesses(code, private_attributes()))
