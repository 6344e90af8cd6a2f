"""What PEFT needs in order to adapt mixtures, and to train new tokens or DoRA under ZeRO-3 and the chunked head."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import deepspeed
import peft
from peft import PeftModel
from peft.tuners import tuners_utils
from peft.tuners.lora import dora
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor
from transformers import PreTrainedModel

from zeroloop.config import Settings, UserError
from zeroloop.model import vocabulary
from zeroloop.model.experts import expert_weight_names
from zeroloop.model.experts_4bit import unpacked_for_peft
from zeroloop.model.loading import Tokenizer
from zeroloop.model.lora_targets import LoraTargets


def trainable_token_indices(
    model: PreTrainedModel, tokenizer: Tokenizer, settings: Settings
) -> dict[str, list[int]] | None:
    """LoraConfig's argument: the rows of `add_special_tokens` in both layers. PEFT keeps tied layers tied."""
    layer_names = vocabulary.embedding_layer_names(model)

    def layers_among(targets: tuple[str, ...]) -> list[str]:
        return [name for name in layer_names if any(f".{name}".endswith(f".{target}") for target in targets)]

    if len(layers_among(settings.additional_target)) == len(layer_names):
        return None  # all of their rows are trained
    if layers_among((*settings.lora_target, *settings.additional_target)):
        embeddings, head = (name.rpartition(".")[2] for name in layer_names)
        raise UserError(
            f"The added tokens ({', '.join(settings.add_special_tokens)}) have their rows trained in {embeddings} and "
            f"{head}. Name neither in lora_target and additional_target, or name both in additional_target."
        )
    token_ids = vocabulary.ids_of(tokenizer, settings.add_special_tokens)
    return dict.fromkeys(layer_names, token_ids)


@contextmanager
def gathering_for_peft(model: PreTrainedModel, settings: Settings) -> Iterator[None]:
    """Let `get_peft_model` read the base weights that ZeRO-3 has partitioned, and the shapes of 4-bit experts.

    Token rows start as copies of the embeddings' rows, and DoRA's magnitudes as the norms of a layer's rows. PEFT
    gathers these itself only while HfDeepSpeedConfig is alive, and then its code for token rows works on CUDA alone.
    """
    embeddings = vocabulary.embedding_weights(model) if settings.add_special_tokens else []
    with (
        deepspeed.zero.GatheredParameters(embeddings),
        mock.patch.object(dora, "gather_params_ctx", deepspeed.zero.GatheredParameters),
        unpacked_for_peft(model),
    ):
        yield


@contextmanager
def keeping_target_names(model: PreTrainedModel) -> Iterator[None]:
    """On a mixture of experts, stop `get_peft_model` from shortening a list of 20 targets or more in the saved config.

    It would make gate_proj of shared_expert.gate_proj. On loading, it takes that bare name to mean the experts too.
    """
    if not expert_weight_names(model):
        yield
        return
    with mock.patch.object(tuners_utils, "MIN_TARGET_MODULES_FOR_OPTIMIZATION", math.inf):
        yield


def check_targets_were_kept(model: PeftModel, targets: LoraTargets, settings: Settings) -> None:
    """In some mixtures, PEFT 0.21 takes any name that ends in gate_proj to mean the experts, and skips the module."""
    lora = model.active_peft_config
    is_left_to_peft = settings.peft_lora_targets and settings.lora_experts
    if is_left_to_peft or not lora.target_parameters or isinstance(targets.modules, str):
        return
    if skipped := sorted(set(targets.modules) - set(lora.target_modules)):
        raise UserError(
            f"PEFT {peft.__version__} cannot adapt {', '.join(skipped)} in this mixture of experts. Install PEFT 0.22 "
            "or later, which needs Python 3.11, or name only attention's projections in lora_target."
        )


class HeadWithTokenRows(TrainableTokensWrapper):
    """PEFT's wrapper has a `weight`, with the trained rows in place, but no `bias`. The chunked head reads both."""

    @property
    def bias(self) -> Tensor | None:
        return self.original_module.bias


def expose_head_bias(model: PeftModel) -> None:
    head = model.get_output_embeddings()
    if isinstance(head, TrainableTokensWrapper):
        head.__class__ = HeadWithTokenRows
