"""Refusing weight files that do not fit their config.json. Transformers would crash, or draw random weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from zeroloop.config.messages import UserError
from zeroloop.model.experts import unpacked_shape


def shape_error(name: str, weight_name: str, in_files: Sequence[int], in_config: Sequence[int]) -> UserError:
    return UserError(
        f"The weight files of {name} do not fit its config.json: {weight_name} has the shape {list(in_files)}, and "
        f"should have {list(in_config)}. Undo any change to either, or download the model again."
    )


@contextmanager
def explain_conversion_failure(name: str) -> Iterator[None]:
    """Transformers stacks and splits some weights as it loads them. Its error only refers to a report in its log."""
    try:
        yield
    except RuntimeError as error:
        if "issues during automatic conversion" not in str(error):
            raise
        # It reports every error of a conversion so, also a GPU that filled up while a weight was stacked or quantized.
        raise UserError(
            f"Transformers cannot convert the weights of {name} as it loads them. Either memory is short, or the "
            "files do not fit its config.json, as when one expert's matrix is missing. "
            "Set TRANSFORMERS_VERBOSITY=warning to see which weight failed, and why."
        ) from None


def check_loading_info(name: str, loading_info: dict[str, Any]) -> None:
    """`loading_info` is what `from_pretrained` returns under `output_loading_info`."""
    missing = sorted(loading_info["missing_keys"])
    if missing:
        raise UserError(f"The files of {name} lack {len(missing)} weights, such as {missing[0]}. Download it again.")
    if loading_info["mismatched_keys"]:
        raise shape_error(name, *min(loading_info["mismatched_keys"]))


def check_quantized_shapes(name: str, model: nn.Module, meta_model: nn.Module) -> None:
    """Transformers checks few shapes of a quantized model. `meta_model` is built from the config alone."""
    expected_shapes = {weight_name: weight.shape for weight_name, weight in meta_model.named_parameters()}
    for weight_name, weight in model.named_parameters():
        if weight_name not in expected_shapes:
            continue
        shape = unpacked_shape(weight)
        if shape.numel() != expected_shapes[weight_name].numel():  # GPT-2's matrices are transposed as they load
            raise shape_error(name, weight_name, shape, expected_shapes[weight_name])
