"""Deciding when a model with fused blocks replays CUDA graphs: at set-up, and again for each micro-batch."""

import gc
from functools import cached_property

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from zeroloop.config import notice
from zeroloop.fast import graph_trial
from zeroloop.fast.block_graphs import BlockGraphRunner, OwnLayers
from zeroloop.fast.by_block import FusedBlocks
from zeroloop.fast.graph_buckets import NO_MORE_GRAPHS
from zeroloop.fast.module_checks import has_hooks
from zeroloop.model.attention import Packing
from zeroloop.model.log_prob_model import LayerReplay, LogProbModel
from zeroloop.model.recomputation import WHY_NO_GRAPHS_WITH_DROPOUT, MemoryPlan

SCALAR_TYPES = (bool, int, float, str)


class GraphedBlocks(LayerReplay):
    def __init__(self, model: LogProbModel, blocks: FusedBlocks) -> None:
        self.model = model
        self.layers = OwnLayers(model.decoder, model.text_hidden_states, blocks.active, blocks.groups)
        self.modules = [model.base.base_model, *model.decoder.modules()]
        self.first_adapter = next((module for module in self.modules if isinstance(module, LoraLayer)), None)
        self.other_parameters = self.layers.other_parameters
        self.watched_attributes: list[tuple[dict[str, object], str]] = []
        self.runner: BlockGraphRunner | None = None
        self.captured_state: list[object] = []

    def why_not_with(self, plan: MemoryPlan) -> str | None:
        if self.why_not:
            return self.why_not
        if plan.recomputed_layers and graph_trial.draws_random_numbers(self.layers, self.example_position_ids()):
            return WHY_NO_GRAPHS_WITH_DROPOUT
        return None

    @cached_property
    def why_not(self) -> str | None:
        model = self.model
        if model.has_router_loss:
            return "the router loss needs results from inside the layers"
        if reason := graph_trial.why_modules_cannot_be_captured(model.decoder):
            return reason
        return graph_trial.why_replay_differs(self.layers, self.example_position_ids())

    def example_position_ids(self) -> Tensor:
        vision = self.model.vision
        position_axes = (3, 1) if vision and vision.uses_mrope else (1,)
        return torch.zeros(*position_axes, 1, dtype=torch.long, device=self.model.dist.device)

    def apply_plan(self, plan: MemoryPlan) -> None:
        self.runner = None
        if plan.cuda_graph_max_seqlen:
            self.runner = BlockGraphRunner(self.layers, plan.tokens, plan.cuda_graph_max_seqlen)

    def __call__(self, input_ids: Tensor, position_ids: Tensor, packing: Packing) -> Tensor | None:
        is_training = torch.is_grad_enabled() and self.layers.decoder.training
        adapters_are_off = self.first_adapter is not None and self.first_adapter.disable_adapters
        if self.runner is None or not is_training or adapters_are_off:
            return None
        if not self.runner.graphs:
            self.watched_attributes = [
                (vars(module), name) for module in self.modules for name in watched_names(module)
            ]
            self.captured_state = self.python_state()
        if self.python_state() != self.captured_state or has_hooks(self.modules):
            notice(f"A module has been hooked or changed, {NO_MORE_GRAPHS}")
            self.stop()
            return None

        hidden = None
        try:
            hidden = self.runner(input_ids, position_ids, packing)
            has_failed = self.runner.capture_failed  # the runner has then said why
        except torch.OutOfMemoryError:
            if not self.runner.graphs:  # the start-up trial then finds a smaller plan
                raise
            notice(f"A capture has run out of memory, {NO_MORE_GRAPHS}")
            has_failed = True
        if has_failed:  # only out here has the error let go of its tensors
            self.stop()
        return hidden

    def python_state(self) -> list[object]:
        """What a loop may change in mid-run, and a replay would ignore."""
        values = [attributes.get(name) for attributes, name in self.watched_attributes]
        return [*values, *(parameter.data_ptr() for parameter in self.other_parameters)]

    def stop(self) -> None:
        self.runner = None
        gc.collect()
        torch.cuda.empty_cache()  # the eager passes need the graphs' memory


def watched_names(module: nn.Module) -> list[str]:
    """Its `forward`, and its scalars, such as `training`, a dropout's rate or a temperature that the loop anneals."""
    return ["forward", *(name for name, value in vars(module).items() if isinstance(value, SCALAR_TYPES))]
