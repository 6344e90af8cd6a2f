"""A whole decoder run through layer.py, for the architectures that are built that way."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.activations import ACT2FN

from zeroloop.fast.activation_offload import HostStack
from zeroloop.fast.blocks import Back, Pass, adapter_of, random_keys
from zeroloop.fast.cuda_graphs import Graphs, Layers
from zeroloop.fast.flat_parameters import flatten, group_numbers
from zeroloop.fast.layer import Layer
from zeroloop.fast.operations import Operations
from zeroloop.memory.estimate import SEGMENT_ELEMENTS
from zeroloop.model.attention import Packing
from zeroloop.model.fusable import activation_of
from zeroloop.model.log_prob_model import DecoderReplacement
from zeroloop.model.probe import hooked
from zeroloop.model.recomputation import MemoryPlan

PLAIN_MODULES = ("Linear", "Linear4bit", "Identity", "Dropout", "ModuleDict", "ParameterDict")


def unfusable_layers(decoder: Any) -> str | None:
    """The fused layers never call the modules, so anything added to one would be ignored without a word."""
    weights = [each for _, each in decoder.layers.named_parameters(remove_duplicate=False)]
    if len(set(weights)) < len(weights):
        return "layers share a weight"
    if hooked(decoder) or any(each._backward_hooks or each._post_accumulate_grad_hooks for each in weights):
        return "the decoder or one of its weights is hooked"
    activation = type(ACT2FN[activation_of(decoder.config)])
    for name, module in decoder.layers.named_modules(prefix="layers"):
        home, kind = type(module).__module__.split(".")[0], type(module).__name__
        known = home == "transformers" or (home in ("torch", "peft", "bitsandbytes") and kind in PLAIN_MODULES)
        known = type(module) is activation if name.endswith(".act_fn") else known
        if module is not decoder.layers and (not known or hooked(module) or vars(module).get("attention_dropout")):
            return f"{name} is replaced or hooked"
        if isinstance(module, LoraLayer) and (
            module.lora_variant or any(module.lora_bias.values()) or list(module.lora_A) != module.active_adapters[:1]
        ):
            return f"{name} is not one plain LoRA"
    return None


class Through(torch.autograd.Function):
    """Some layers as one node of autograd's graph, between the hidden states and the flat parameters."""

    @staticmethod
    def forward(ctx: Any, layers: Layers, now: Pass, x: Tensor, *flats: Tensor) -> Tensor:
        y, ctx.back = layers(x.detach(), now)
        ctx.gradients, ctx.flats = now.gradients, flats
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        back, ctx.back = ctx.back, None
        if back is None:
            raise RuntimeError("Fused layers allow one backward pass for each forward pass. Set fast_paths to false.")
        dx = back(dy.contiguous())
        return None, None, dx, *(ctx.gradients.pop(flat) for flat in ctx.flats)


class FusedDecoder(DecoderReplacement):
    def __init__(self, decoder: Any, optimizer: torch.optim.Optimizer, operations: Operations) -> None:
        self.decoder, self.operations, self.plan = decoder, operations, MemoryPlan(0)
        groups = group_numbers(optimizer)
        self.layers = [Layer(layer, decoder.config, number, groups) for number, layer in enumerate(decoder.layers)]
        self.pieces = [piece for layer in self.layers for piece in layer.pieces()]
        self.adapters = [module for module in decoder.layers.modules() if isinstance(module, LoraLayer)]
        self.dropout = any(adapter and adapter[3] for adapter in map(adapter_of, self.adapters))
        self.segments: list[tuple[range, list[nn.Parameter]]] = [(range(len(self.layers)), [])]
        self.overwritten: Counter[Tensor | None] = Counter()  # elements of each flat gradient that need no zeroing
        self.graphs: Graphs | None = None
        self.fuses_mlp_adapters = all(layer.products.adapted for layer in self.layers)

    def flatten(self, optimizer: torch.optim.Optimizer) -> dict[nn.Parameter, list[tuple[nn.Parameter, int]]]:
        """One segment hands DeepSpeed all its gradients at once, so a large model has one for each layer."""
        count, trained = len(self.layers), sum(p.numel() for p in self.decoder.layers.parameters() if p.requires_grad)
        spans = [range(count)] if trained <= SEGMENT_ELEMENTS else [range(first, first + 1) for first in range(count)]
        self.segments = [
            (span, flatten((piece for number in span for piece in self.layers[number].pieces()), optimizer))
            for span in spans
        ]
        for piece in self.pieces:
            self.overwritten[piece.flat] += piece.overwritten * piece.value.numel()
        views: dict[nn.Parameter, list[tuple[nn.Parameter, int]]] = {
            flat: [] for _, flats in self.segments for flat in flats
        }
        for piece in self.pieces:
            if piece.flat is not None:
                offset = piece.offset
                for parameter in piece.parameters:
                    views[piece.flat].append((parameter, offset))
                    offset += parameter.numel()
        return views

    def refresh_views(self) -> None:
        for piece in self.pieces:
            piece.follow()

    def apply_plan(self, plan: MemoryPlan) -> None:
        self.plan = plan
        if plan.cuda_graph_max_seqlen:
            segments = [(partial(self.run, span, flats, None), flats) for span, flats in self.segments]
            self.graphs = Graphs(segments, plan.tokens, plan.cuda_graph_max_seqlen)

    def __call__(self, embeddings: Tensor, position_ids: Tensor, packing: Packing, positions: Tensor) -> Tensor:
        """The last hidden states at `positions`."""
        now = Pass(
            self.operations,
            packing,
            self.rotary(embeddings, position_ids),
            random_keys([len(embeddings)], embeddings.device) if self.dropout and self.decoder.training else None,
            adapters=bool(self.adapters) and not self.adapters[0].disable_adapters,
            selective_recompute=self.plan.selective_recompute,
        )
        x = embeddings
        if not torch.is_grad_enabled():
            for layer in self.layers:
                x = layer.checkpointed(x, now, lambda: embeddings)[0]
            return self.decoder.norm(x[positions])
        host = HostStack(x.device) if self.plan.offload_inputs and x.is_cuda else None
        replays = self.graphs.stand_ins(x, now) if self.graphs else None
        for number, (span, flats) in enumerate(self.segments):
            x = Through.apply(replays[number] if replays else partial(self.run, span, flats, host), now, x, *flats)
        return self.decoder.norm(x.index_select(0, positions))

    def rotary(self, embeddings: Tensor, position_ids: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        module, kinds = self.decoder.rotary_emb, {layer.kind for layer in self.layers}
        if isinstance(module.rope_type, dict):  # Gemma turns at another rate in its sliding layers
            tables = {kind: module(embeddings, position_ids, kind) for kind in kinds}
        else:
            tables = dict.fromkeys(kinds, module(embeddings, position_ids))
        return {kind: (cos[0], sin[0]) for kind, (cos, sin) in tables.items()}

    def run(
        self, span: range, flats: Sequence[Tensor], host: HostStack | None, x: Tensor, now: Pass
    ) -> tuple[Tensor, Back]:
        backs = []
        for number in span:
            # The first layers are the recomputed ones: the backward pass reaches them when memory is emptiest.
            if number < self.plan.recomputed_layers:
                x, back = self.layers[number].checkpointed(x, now, host.push(x) if host else x.detach)
            else:
                x, back = self.layers[number](x, now)
            backs.append(back)

        def back_through_all(dy: Tensor) -> Tensor:
            for flat in flats:
                if flat not in now.gradients:
                    now.gradients[flat] = torch.empty_like(flat)
                if self.overwritten[flat] < len(flat):
                    now.gradients[flat].zero_()
            while backs:
                dy = backs.pop()(dy)
            return dy

        return x, back_through_all
