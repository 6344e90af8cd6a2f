"""Deciding when a model with fused blocks replays CUDA graphs: at set-up, and again for each micro-batch."""

from functools import cached_property

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from zeroloop.config import notice
from zeroloop.fast import graph_trial
from zeroloop.fast.block_graphs import BlockGraphRunner, OwnLayers
from zeroloop.fast.by_block import FusedBlocks
from zeroloop.model.attention import Packing
from zeroloop.model.log_prob_model import LayerReplay, LogProbModel
from zeroloop.model.recomputation import MemoryPlan


class GraphedBlocks(LayerReplay):
    def __init__(self, model: LogProbModel, blocks: FusedBlocks) -> None:
        self.model = model
        self.layers = OwnLayers(model.decoder, model.text_hidden_states, blocks.active, blocks.groups)
        self.modules = [model.base.base_model, *model.decoder.modules()]
        self.first_adapter = next((module for module in self.modules if isinstance(module, LoraLayer)), None)
        self.runner: BlockGraphRunner | None = None

    @cached_property
    def why_not(self) -> str | None:
        model = self.model
        if model.has_router_loss:
            return "the router loss needs results from inside the layers"
        if reason := graph_trial.why_modules_cannot_be_captured(model.decoder):
            return reason
        position_axes = (3, 1) if model.vision and model.vision.uses_mrope else (1,)
        position_ids = torch.zeros(*position_axes, 1, dtype=torch.long, device=model.dist.device)
        return graph_trial.why_replay_differs(self.layers, position_ids)

    def apply_plan(self, plan: MemoryPlan) -> None:
        self.runner = None
        if plan.cuda_graph_max_seqlen:
            self.runner = BlockGraphRunner(self.layers, plan.tokens, plan.cuda_graph_max_seqlen)

    def __call__(self, input_ids: Tensor, position_ids: Tensor, packing: Packing) -> Tensor | None:
        is_training = torch.is_grad_enabled() and self.layers.decoder.training
        adapters_are_off = self.first_adapter is not None and self.first_adapter.disable_adapters
        if self.runner is None or not is_training or adapters_are_off:
            return None
        if graph_trial.has_hooks(self.modules):
            notice("A module has been hooked, so the layers run without CUDA graphs from here on.")
            self.runner = None
            torch.cuda.empty_cache()  # the eager passes need the graphs' memory
            return None
        return self.runner(input_ids, position_ids, packing)
