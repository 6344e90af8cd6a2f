"""train.py with the experts' kernels, in Triton's interpreter, equals the plain loop.

The interpreter must be chosen before Triton is imported, so each case runs this file as a script.
"""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support.equivalence import compare, fast_line
from support.families import FAMILIES
from support.harness import save_tiny_model

from zeroloop.fast import by_block
from zeroloop.fast.experts import find_experts


@pytest.mark.slow
@pytest.mark.parametrize(("family", "ranks", "stage"), [("gemma4-26b-a4b", 1, 1), ("gpt-oss", 2, 3)])
def test_training_with_one_layer_recomputed(tmp_path, family, ranks, stage):
    pytest.importorskip("triton", minversion="3.8")  # the interpreter of 3.6 fails with NumPy 2.4
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__, tmp_path, family, str(ranks), str(stage)], env=environment, check=True)


def use_expert_kernels_and_recompute_one_layer(rank):
    def __init__(self, decoder, *arguments, own=by_block.FusedBlocks.__init__, **options):
        own(self, decoder, *arguments, **options)
        self.forwards += find_experts(decoder)

    def apply_plan(self, plan, own=by_block.LogProbModel.apply_plan):
        own(self, replace(plan, recomputed_layers=1))

    by_block.FusedBlocks.__init__ = __init__
    by_block.LogProbModel.apply_plan = apply_plan


def train(folder, family, ranks, stage):
    model = save_tiny_model(folder / "model", **FAMILIES[family])
    output = compare(folder, model, "lora", ranks, stage, before=use_expert_kernels_and_recompute_one_layer)
    assert "experts" in fast_line(output), output


if __name__ == "__main__":
    train(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
