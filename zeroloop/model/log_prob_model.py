"""The module that the engine wraps: a micro-batch in, the trained tokens' log-probabilities out."""

import sys
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from zeroloop.config.messages import UserError
from zeroloop.dataset.collation import Batch
from zeroloop.fast.decoder import FusedDecoder, unfusable_config, unfusable_layers
from zeroloop.fast.flat_parameters import split_large_groups
from zeroloop.fast.operations import Operations
from zeroloop.model import probe
from zeroloop.model.attention import Packing, packed, use_packed_attention
from zeroloop.model.device import Job, choose_operations, measure_flops, on_any_rank
from zeroloop.model.head import Head
from zeroloop.model.inspection import count_flops, shape_of
from zeroloop.model.loading import (
    forget_unused_renamings,
    keep_4bit_weights_trainable,
    refuse_what_the_adapter_would_lack,
    takes_images,
)
from zeroloop.model.vision import Vision


class LogProbOutput(NamedTuple):
    log_probs: Tensor  # [N] in fp32, one for each of the batch's targets
    router_loss: Tensor  # a mixture of experts' balancing loss, summed over the trained tokens; else 0


class LogProbModel(nn.Module):
    """Takes the fastest of three paths that gives what the model's own forward pass gives on each row alone:

    fused    our own layers and flat parameters, which replace their members in `optimizer`
    packed   the model's layers, on rows end to end
    padded   the model's whole forward pass
    """

    def __init__(self, model: Any, optimizer: torch.optim.Optimizer, run: Job) -> None:
        super().__init__()
        self.model, self.device, self.agreed = model, run.device, partial(on_any_rank, run)
        if len(precisions := set(run.gather(run.settings.precision))) > 1:
            raise UserError(f"The ranks' devices chose {' and '.join(sorted(precisions))}. Set precision to fp16.")
        refuse_what_the_adapter_would_lack(model)
        keep_4bit_weights_trainable(model)
        forget_unused_renamings(self.base)
        self.shape = shape_of(self.base)
        operations, no_kernels = choose_operations(run)
        self.no_kernels = self.agreed(no_kernels)
        self.operations = Operations() if self.no_kernels else operations
        self.peak_flops = measure_flops(run.device, self.base.dtype)
        text = self.base.config.get_text_config()
        self.head = Head(self.base.get_output_embeddings(), text, self.operations)
        self.routed = bool(getattr(text, "output_router_logits", False))
        self.flats = nn.ParameterList()
        self.fused: FusedDecoder | None = None
        self.sharded = run.ds_config["zero_optimization"]["stage"] == 3
        self.vision = Vision(self.base, run) if takes_images(self.base.config) else None
        self.sees_images = bool(self.vision)
        decoder = self.base.get_decoder() if self.vision else self.base.base_model

        # Each `no_...` is None where the path applies, and otherwise the reason why it does not.
        self.no_packing = probe.unpackable_structure(self.base)
        if not self.no_packing:
            use_packed_attention(text)
        self.no_fusing = (
            (None if run.settings.fast_paths else "fast_paths is off")
            or ("ZeRO-3 gathers weights module by module" if self.sharded else None)
            or self.no_packing
            or unfusable_config(self.base.config)
            or unfusable_layers(decoder)
        )
        if not self.no_fusing:
            self.fused = FusedDecoder(decoder, optimizer, self.operations)
            self.no_fusing = self.agreed(self.mismatch())
            if self.no_fusing:
                self.fused = None
            else:
                self.flats.extend(self.fused.flatten(optimizer))
        if not self.sharded:
            split_large_groups(optimizer)
        self.train()

    @property
    def base(self) -> Any:
        """The Transformers model, inside PEFT's wrapper if there is one."""
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

    def start(self, images: bool = True) -> None:
        """What must wait for `deepspeed.initialize`, which moves the weights and lets a sharded model run.

        Without `images` in the data, an image-text model whose tower is frozen runs as a text model.
        """
        self.sees_images = self.vision is not None and (images or self.vision.trained)
        if self.fused:
            for piece in self.fused.pieces:
                piece.follow()
        elif not self.no_packing:
            self.no_packing = self.agreed(self.mismatch())
        if self.vision and self.sees_images:
            self.eval()
            self.vision.speed_up()
            self.train()

    def mismatch(self) -> str | None:
        self.eval()
        try:
            vision = self.vision if self.sees_images else None
            return probe.mismatch(self.base, self.head, lambda *both: self.decode(*both)[0], self.device, vision)
        except (TypeError, AttributeError, IndexError) as error:  # such as arithmetic on our stand-in for a mask
            return f"its forward pass fails on rows end to end ({error})"
        finally:
            self.train()

    def forward(self, batch: Batch) -> LogProbOutput:
        # ZeRO-3 gathers the tower's weights on all ranks together, and every stage sums its gradients so.
        if self.vision and self.sees_images and not batch.images and (self.sharded or self.vision.trained):
            batch = self.vision.with_an_image(batch)
        if self.no_packing:
            log_probs, router_logits = self.padded(batch)
            starts: Sequence[int] = range(0, max(batch.lengths) * len(batch.lengths), max(batch.lengths))
        else:
            hidden, router_logits = self.decode(batch, Packing(batch.cu_seqlens, max(batch.lengths), batch.lengths))
            log_probs = self.head(hidden, batch.targets)
            starts = [sum(batch.lengths[:count]) for count in range(len(batch.lengths))] if self.routed else []
        router_loss = self.router_loss(router_logits, starts, batch) if self.routed else log_probs.new_zeros(())
        return LogProbOutput(log_probs, router_loss)

    def decode(self, batch: Batch, packing: Packing) -> tuple[Tensor, Any]:
        """The hidden states at the trained positions, and the routers' logits."""
        input_ids, position_ids = batch.input_ids[None], batch.position_ids[None]
        if self.vision:
            position_ids = self.vision.positions(batch)
        if self.fused:
            embeddings = self.fused.decoder.embed_tokens(batch.input_ids)
            if self.vision and batch.images:
                embeddings = self.vision.fill(embeddings, batch)
            return self.fused(embeddings, position_ids, packing, batch.target_positions), None
        with packed(packing):  # without a mask, Transformers would wait for the device to look for packed rows
            result = self.base.base_model(
                input_ids=input_ids,
                position_ids=position_ids,
                attention_mask=torch.ones_like(input_ids),
                use_cache=False,
                **self.options(batch, input_ids),
            )
        return result[0][0].index_select(0, batch.target_positions), getattr(result, "router_logits", None)

    def padded(self, batch: Batch) -> tuple[Tensor, Any]:
        def pad(values: Tensor) -> Tensor:
            return pad_sequence(list(values.split(batch.lengths)), batch_first=True)

        input_ids, mask = pad(batch.input_ids), pad(torch.ones_like(batch.input_ids))
        result = self.base(input_ids=input_ids, attention_mask=mask, use_cache=False, **self.options(batch, input_ids))
        logits = result.logits[batch.sequence_ids, batch.position_ids[batch.target_positions]]
        return -F.cross_entropy(logits.float(), batch.targets, reduction="none"), getattr(result, "router_logits", None)

    def options(self, batch: Batch, input_ids: Tensor) -> dict[str, Any]:
        images = self.vision.inputs(batch, input_ids) if self.vision and self.sees_images else {}
        return {"output_router_logits": True, **images} if self.routed else images

    def router_loss(self, router_logits: Sequence[Tensor], starts: Sequence[int], batch: Batch) -> Tensor:
        """The model's own balancing loss, taken on each sequence alone so that no split can change it."""
        base = self.base
        balance = getattr(sys.modules[type(base).__module__], "load_balancing_loss_func", None)
        if balance is None or not hasattr(base, "num_experts_per_tok"):
            raise UserError(
                f"The router loss of {type(base).__name__} cannot be taken for each row alone. "
                "Set output_router_logits to false in the model's config.json."
            )
        losses = [
            balance(
                tuple(layer[start : start + length] for layer in router_logits),
                base.num_experts,
                base.num_experts_per_tok,
            )
            for start, length in zip(starts, batch.lengths, strict=True)
        ]
        return base.router_aux_loss_coef * torch.stack(losses).float()[batch.sequence_ids].sum()

    @cached_property
    def names(self) -> dict[nn.Parameter, str]:
        return {each: name for name, each in self.model.named_parameters()}

    def members(self, parameter: nn.Parameter) -> list[tuple[str, int, tuple[int, ...]]]:
        """The name, offset and shape of each of `self.model`'s parameters within one that the optimizer holds."""
        names, found = self.names, []
        if parameter in names:
            return [(names[parameter], 0, tuple(getattr(parameter, "ds_shape", parameter.shape)))]
        for piece in self.fused.pieces if self.fused else ():
            offset = piece.offset
            for each in piece.parameters if piece.flat is parameter else ():
                found.append((names[each], offset, tuple(each.shape)))
                offset += each.numel()
        return found

    def flops(self, batch: Batch) -> float:
        """The arithmetic that the micro-batch needs, counting no recomputation."""
        return count_flops(self.shape, batch.lengths, len(batch.targets))
