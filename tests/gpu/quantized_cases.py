"""Models that are published quantized, against plain twins that hold the same numbers. Each runs in its own process:

    PYTHONPATH=.:tests python tests/gpu/quantized_cases.py NAME FOLDER

A GPU loads them through other code of Transformers and bitsandbytes than a CPU does. Without one, this is a rehearsal.
"""

from functools import partial
from pathlib import Path

from gpu.fast_path_cases import HAS_GPU, SIZES, relative_error, run, run_named_case
from support import published, quantized
from support.cli import logits, plain
from support.equivalence import fast_line
from support.harness import save_tiny_model, write_ds_config

from zeroloop.config import Settings
from zeroloop.model import inference
from zeroloop.tools import cli

# Every token goes to every expert, or else rounding would change the routing and hide any other error.
ALL_EXPERTS = {"num_experts_per_tok": 4}
SETTINGS = {"max_steps": 3, "eval_steps": 3, "lora_dropout": 0.0, "learning_rate": 2e-4}
LOGITS_TOLERANCE = 0.02  # relative, for a pass in bf16


def source_model(**changes):
    routing = ALL_EXPERTS if "num_experts_per_tok" in changes else {}
    return save_tiny_model(Path("source"), **changes | SIZES | routing)


def save_4bit_mixture(models, folder):
    """With a tensor for each expert, as Transformers 4 saved them."""
    published.publish(models(**published.QWEN3_MOE), folder, published.is_linear_in_transformers_4).rename("quantized")
    published.with_rounded_experts(folder).rename("plain")


def trains_and_exports(save, stage=1):
    save(source_model, Path())
    result = run("out", model_name_or_path="quantized", deepspeed=write_ds_config(Path(), stage), **SETTINGS)
    twin = run("twin", model_name_or_path="plain", fast_paths=False, **SETTINGS)
    print(fast_line(result.output))
    assert ("kernels" in fast_line(result.output)) == HAS_GPU, result.output
    print(f"losses: {result.losses.tolist()} beside {twin.losses.tolist()}")
    assert relative_error(result.losses, twin.losses) < 0.002
    assert relative_error(result.grad_norms, twin.grad_norms) < 0.03

    expected = logits(plain("plain", adapter="out/final").eval())
    cli.main(["export", "out", "merged", "--merge"])
    assert relative_error(logits(plain("merged")).float(), expected) < LOGITS_TOLERANCE
    settings = Settings(model_name_or_path="quantized", quantize_experts=save is save_4bit_mixture, precision="bf16")
    model = inference.load_model("out/final", settings)
    with model.device:  # for the inputs
        loaded = logits(model)
    assert relative_error(loaded.float().cpu(), expected) < LOGITS_TOLERANCE


CASES = {
    "4bit": partial(trains_and_exports, quantized.save_bitsandbytes),
    "4bit-mixture": partial(trains_and_exports, save_4bit_mixture),
    "4bit-mixture-zero3": partial(trains_and_exports, save_4bit_mixture, stage=3),
    "fp8-mixture": partial(trains_and_exports, quantized.save_fp8_mixture),
    "mxfp4": partial(trains_and_exports, quantized.save_mxfp4),
}

if __name__ == "__main__":
    run_named_case(CASES)
