"""The module that the engine wraps: a micro-batch goes in, and its targets' log-probabilities come out.

It has three paths, which all give what the model's own forward pass gives on each sequence alone:

    padded   the model's whole forward pass, on a padded batch
    packed   the model's own layers on packed sequences, then the chunked head; taken if a probe agrees with `padded`
    fused    as `packed`, with the layers that `fast.fuse_layers` installs

Where there are no fused layers, `fast.fuse_layers` may instead put fused blocks inside the model's own layers.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from peft import PeftModel
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from zeroloop.config import Settings
from zeroloop.dataset.collation import Batch
from zeroloop.distributed.context import DistContext
from zeroloop.ds_internals.stage3 import gathered_on_use
from zeroloop.model import probe
from zeroloop.model.attention import Packing, has_varlen, packed, use_packed_attention
from zeroloop.model.head import Head, LogitsFn, recording_inputs
from zeroloop.model.inspection import shape_of
from zeroloop.model.loading import HFModel, takes_images
from zeroloop.model.mid_run_changes import ChangeGuard
from zeroloop.model.recomputation import MemoryPlan, enable_gradient_checkpointing, recompute_in_forward_context
from zeroloop.model.recurrent import keep_transformers_off_fla, run_each_sequence_alone
from zeroloop.model.router_loss import summed_router_loss
from zeroloop.model.vision import Vision
from zeroloop.model.workarounds import (
    assumes_left_padding,
    forget_longest_sequence,
    gather_altup_with_its_layer,
    turn_off_hub_kernels,
)

RouterLogits = Sequence[Tensor] | None  # for each layer of a mixture of experts: [tokens, experts]
LayersFn = Callable[[Tensor, Tensor, Packing], Tensor]  # see `LogProbModel.text_hidden_states`


class LogProbOutput(NamedTuple):
    log_probs: Tensor  # [N] in fp32, one for each of the batch's targets
    router_loss: Tensor  # a mixture of experts' balancing loss, summed over the targets; otherwise 0
    hidden: Tensor | None = None  # [N, hidden], the output layer's input; None if the model never calls that layer
    mapped: Tensor | None = None  # [N, ...], the results of `map_logits`, if one was given


@dataclass
class WhyNot:
    """For each fast path, the reason why it is off, or None if it is on."""

    packing: str | None
    fused_layers: str | None
    kernels: str | None
    cuda_graphs: str | None
    async_step: str | None  # the optimizer step without a host sync
    fused_blocks: str | None = None  # these two stay None where they do not apply
    delta_net_kernels: str | None = None


class BlockReplacement(ABC):
    """What `fast.fuse_layers` puts in place of some modules inside the model's own layers."""

    has_weights: bool  # norms, MLPs or linear layers are among them, and not only attention and delta nets
    is_probed: bool  # False where ZeRO-3's own hooks gather the layers, which cannot run before they have those
    has_delta_net_kernels: bool
    fuses_mlp_adapters: bool

    @property
    @abstractmethod
    def kinds(self) -> list[str]:
        """Of the blocks, for the summary."""

    @abstractmethod
    def active(self, packing: Packing | None) -> AbstractContextManager[object]:
        """The blocks run in this context, for one forward pass. Outside it, the model's own modules do."""

    @abstractmethod
    def turn_off_kernels(self) -> None: ...

    @abstractmethod
    def refresh_views(self) -> None:
        """Make the model's parameters views of the flat ones again, after DeepSpeed has moved those."""


class LayerReplay(ABC):
    """What `fast.fuse_layers` adds to fused blocks: the model's own layers as CUDA graphs."""

    @abstractmethod
    def why_not_with(self, plan: MemoryPlan) -> str | None:
        """Call it after `finish_setup`, since it tries them."""

    @abstractmethod
    def apply_plan(self, plan: MemoryPlan) -> None: ...

    @abstractmethod
    def __call__(self, input_ids: Tensor, position_ids: Tensor, packing: Packing) -> Tensor | None:
        """As `LogProbModel.text_hidden_states`. Returns None if the micro-batch must run eagerly."""


class DecoderReplacement(ABC):
    """What `fast.fuse_layers` puts in place of the decoder's layers."""

    fuses_mlp_adapters: bool  # the MLPs' adapters run inside their activation, which then keeps less

    @abstractmethod
    def __call__(self, embeddings: Tensor, position_ids: Tensor, packing: Packing, positions: Tensor) -> Tensor:
        """From embeddings [T, hidden] to the final hidden states at `positions`: [N, hidden]."""

    @abstractmethod
    def turn_off_kernels(self) -> None: ...

    @abstractmethod
    def refresh_views(self) -> None:
        """Make the model's parameters views of the flat ones again, after DeepSpeed has moved those."""

    @abstractmethod
    def apply_plan(self, plan: MemoryPlan) -> None: ...


class LogProbModel(nn.Module):
    def __init__(self, model: HFModel, settings: Settings, dist: DistContext, sharded: bool = False) -> None:
        """`sharded` says that ZeRO-3 partitions the model's weights."""
        super().__init__()
        self.model = model
        self.dist = dist
        self.sharded = sharded
        self.shape = shape_of(self.base)
        text_config = self.base.config.get_text_config()
        self.head = Head(self.base.get_output_embeddings(), text_config)
        self.has_router_loss = bool(getattr(text_config, "output_router_logits", False))
        self.vision = Vision(self.base, settings, dist.device) if takes_images(self.base.config) else None
        self.sees_images = self.vision is not None
        self.dynamic_ropes = [module for module in model.modules() if getattr(module, "rope_type", None) == "dynamic"]
        self.masks_padding = not assumes_left_padding(self.base)

        # `fast.fuse_layers` fills these.
        self.fused: DecoderReplacement | None = None
        self.blocks: BlockReplacement | None = None
        self.replay: LayerReplay | None = None
        self.flat_parameters = nn.ParameterList()  # registered here, so that the engine finds them
        self.flat_views: dict[nn.Parameter, list[tuple[nn.Parameter, int]]] = {}  # the parameters in each, by offset

        self.change_guard = ChangeGuard(model, honours_freezing=settings.reference_mode)

        no_packing: str | None
        if settings.reference_mode:
            off = no_packing = "reference_mode is on"
        else:
            off = "train.py does not apply them" if settings.fast_paths else "fast_paths is off"
            turn_off_hub_kernels(self.base)
            no_packing = probe.unpackable_structure(self.base)
        self.why_not = WhyNot(no_packing, fused_layers=off, kernels=off, cuda_graphs=off, async_step=off)
        if self.packs_sequences:
            use_packed_attention(text_config)
            run_each_sequence_alone(self.decoder, sharded)
        keep_transformers_off_fla(self.decoder)
        if sharded:
            gather_altup_with_its_layer(self.decoder)
        self.train()

    @property
    def base(self) -> PreTrainedModel:
        """The Transformers model, without PEFT's wrapper."""
        return self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model

    @property
    def decoder(self) -> PreTrainedModel:
        """The language model's embeddings, layers and final norm."""
        return self.base.get_decoder() if self.vision else self.base.base_model

    @property
    def packs_sequences(self) -> bool:
        return self.why_not.packing is None

    @property
    def trains_vision(self) -> bool:
        return self.vision is not None and self.vision.trained

    # Set-up

    def finish_setup(self, has_images: bool) -> None:
        """Call it after `deepspeed.initialize`, which moves the weights and lets a sharded model run.

        It probes whether packing is exact for this model, and falls back to padding if not. If the data has no images
        and the vision tower is frozen, an image-text model runs as a text model.
        """
        self.sees_images = self.vision is not None and (has_images or self.trains_vision)
        if self.blocks:
            self.blocks.refresh_views()
        if self.fused:  # it has been probed already
            self.fused.refresh_views()
        elif self.packs_sequences:
            self.why_not.packing = self.probe_packing()
            if self.why_not.packing and self.blocks and not self.blocks.is_probed:
                self.why_not.fused_blocks = self.why_not.packing
                self.blocks = None
                self.why_not.packing = self.probe_packing()
        if self.vision and self.sees_images:
            self.vision.check_inputs()
        bypasses_adapters = self.fused or (self.blocks and self.blocks.has_weights)
        self.change_guard.start(fused_modules=self.decoder if bypasses_adapters else None)

    def probe_packing(self) -> str | None:
        if not self.sharded:
            return self.probe_current_path()
        # ZeRO-3 gathers a weight that is read without a call to its module, but only inside `engine(batch)`.
        with gathered_on_use(self.base, self.check_other_ranks_are_probing):
            return self.probe_current_path()

    def probe_current_path(self, with_images: bool = True, backward: bool = False) -> str | None:
        """How the packed or fused path differs from the model's own forward pass on any rank, if it does.

        With `backward`, it compares gradients too. Under ZeRO-3 that works only before `deepspeed.initialize`, since
        the engine's hooks would take it for a training step's backward pass.
        """

        def hidden_states(batch: Batch, packing: Packing) -> Tensor:
            return self.packed_hidden_states(batch, packing)[0]

        vision = self.vision if self.sees_images and with_images else None
        self.eval()
        try:
            mismatch = probe.mismatch(self.base, self.head, hidden_states, self.dist.device, vision, backward)
        except probe.FailedOnAnotherRank as failure:
            return str(failure)  # the ranks have already agreed on it
        except (TypeError, AttributeError, IndexError) as error:  # such as arithmetic on our stand-in for the mask
            mismatch = f"its forward pass fails on packed sequences ({error})"
        except Exception as error:
            if not (self.fused or self.blocks):
                raise
            mismatch = f"they fail to run here ({probe.describe(error)})"  # such as a kernel that does not compile
        finally:
            self.train()
        # Ranks on different paths would plan different micro-batches, and hang.
        return self.dist.first_not_none(mismatch)

    def check_other_ranks_are_probing(self) -> None:
        """Call it before each collective inside the probe, which a rank that has failed would never join.

        Such a rank is sharing its reason at the end of `probe_current_path`, and this call receives it.
        """
        if reason := self.dist.first_not_none(None):
            raise probe.FailedOnAnotherRank(reason)

    def turn_off_kernels(self, reason: str) -> None:
        """Let the layers and the head run in plain torch. Any CUDA graphs still hold the kernels."""
        self.why_not.kernels = reason
        self.head.kernel = None
        for replacement in (self.fused, self.blocks):
            if replacement:
                replacement.turn_off_kernels()

    def why_no_cuda_graphs(self) -> str | None:
        if self.why_not.cuda_graphs:
            return self.why_not.cuda_graphs
        if self.sees_images:
            return "they would keep memory that the vision tower needs between replays"
        if not has_varlen(self.dist.device, self.base.dtype, self.shape.head_size):
            return "they need variable-length attention, in 16 bits on Ampere or later"
        return self.why_not.packing

    def apply_plan(self, plan: MemoryPlan) -> None:
        """Set the head's chunk size and the recomputation. The layers also start to use any planned CUDA graphs."""
        self.head.chunk_logits = plan.chunk_logits
        if self.fused:
            self.fused.apply_plan(plan)
        if self.replay:
            self.replay.apply_plan(plan)
        own_layers_recomputed = 0 if self.fused else plan.recomputed_layers
        if own_layers_recomputed or plan.recompute_vision_tower:
            enable_gradient_checkpointing(
                self.base, self.vision is not None, self.shape.layers, own_layers_recomputed, plan.offload_inputs
            )
        recompute_in_forward_context(self.base)

    # The forward pass

    def forward(self, batch: Batch, map_logits: LogitsFn | None = None) -> LogProbOutput:
        """`map_logits(logits, chunk)` is called on the targets' logits, a chunk at a time, with gradients."""
        self.change_guard.check()
        for rotary in self.dynamic_ropes:
            forget_longest_sequence(rotary)
        # Gathering the tower's weights and reducing its gradients are collectives, so every rank must run it.
        if self.vision and self.sees_images and not batch.images and (self.sharded or self.trains_vision):
            batch = self.vision.with_an_image(batch)

        max_seqlen = max(batch.lengths)
        hidden: Tensor | None
        if self.packs_sequences:
            hidden, router_logits = self.packed_hidden_states(
                batch, Packing(batch.cu_seqlens, max_seqlen, batch.lengths)
            )
            log_probs, mapped = self.head(hidden, batch.targets, map_logits)
            starts = list(accumulate(batch.lengths[:-1], initial=0))
        else:
            logits, hidden, router_logits = self.padded_logits(batch)
            log_probs = -F.cross_entropy(logits.float(), batch.targets, reduction="none")
            mapped = self.head.map_whole_logits(logits, map_logits)
            starts = [index * max_seqlen for index in range(len(batch.lengths))]

        if self.has_router_loss:
            router_loss = summed_router_loss(self.base, router_logits or (), starts, batch)
        else:
            router_loss = log_probs.new_zeros(())
        return LogProbOutput(log_probs, router_loss, hidden, mapped)

    def packed_hidden_states(self, batch: Batch, packing: Packing) -> tuple[Tensor, RouterLogits]:
        """The final hidden states at the target positions: [N, hidden]."""
        position_ids = self.vision.positions(batch) if self.vision else batch.position_ids[None]
        if self.fused:
            # Hooks on the embeddings, such as NEFTune's, expect a batch axis.
            embeddings = self.decoder.embed_tokens(batch.input_ids[None]).squeeze(0)  # [T, hidden]
            if self.vision and batch.images:
                embeddings = self.vision.merge_image_features(embeddings, batch)
            return self.fused(embeddings, position_ids, packing, batch.target_positions), None

        input_ids = batch.input_ids[None]  # [1, T]
        replayed = self.replay(input_ids, position_ids, packing) if self.replay else None
        if replayed is not None:
            return replayed.index_select(0, batch.target_positions), None

        packing.uses_model_mask = bool(self.vision and batch.images and self.vision.looks_ahead)
        with self.blocks_active(packing):
            output = self.run_own_layers(input_ids, position_ids, packing, self.extra_inputs(batch, input_ids))
        hidden = output[0].squeeze(0)  # [T, hidden]
        return hidden.index_select(0, batch.target_positions), getattr(output, "router_logits", None)

    def text_hidden_states(self, input_ids: Tensor, position_ids: Tensor, packing: Packing) -> Tensor:
        """From packed token ids [1, T], without images, to all the final hidden states: [T, hidden]."""
        return self.run_own_layers(input_ids, position_ids, packing, extra_inputs={})[0].squeeze(0)

    def run_own_layers(
        self, input_ids: Tensor, position_ids: Tensor, packing: Packing, extra_inputs: dict[str, Any]
    ) -> ModelOutput:
        with packed(packing):
            return self.base.base_model(
                input_ids=input_ids,
                position_ids=position_ids,
                attention_mask=torch.ones_like(input_ids),  # without one, Transformers syncs to look for packed rows
                use_cache=False,
                **extra_inputs,
            )

    def padded_logits(self, batch: Batch) -> tuple[Tensor, Tensor | None, RouterLogits]:
        """The logits and the final hidden states at the target positions: [N, vocabulary] and [N, hidden]."""

        def pad(values: Tensor) -> Tensor:
            return pad_sequence(list(values.split(batch.lengths)), batch_first=True)  # [S, longest]

        input_ids = pad(batch.input_ids)
        # The padding is on the right, so even unmasked, causal attention keeps it from the rows.
        attention_mask = pad(torch.ones_like(batch.input_ids)) if self.masks_padding else torch.ones_like(input_ids)
        extra_inputs = self.extra_inputs(batch, input_ids)
        head = self.base.get_output_embeddings()
        with self.blocks_active(None), recording_inputs(head, input_ids.shape) as head_inputs:
            output = self.base(input_ids=input_ids, attention_mask=attention_mask, use_cache=False, **extra_inputs)
        at_targets = (batch.sequence_ids, batch.position_ids[batch.target_positions])
        hidden = head_inputs[-1][at_targets] if head_inputs else None
        return output.logits[at_targets], hidden, getattr(output, "router_logits", None)

    def blocks_active(self, packing: Packing | None) -> AbstractContextManager[object]:
        return self.blocks.active(packing) if self.blocks else nullcontext()

    def extra_inputs(self, batch: Batch, input_ids: Tensor) -> dict[str, Any]:
        inputs: dict[str, Any] = {}
        if self.vision and self.sees_images:
            inputs |= self.vision.inputs(batch, input_ids)
        if self.has_router_loss:
            inputs["output_router_logits"] = True
        return inputs
