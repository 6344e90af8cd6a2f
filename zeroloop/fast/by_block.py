"""Speed by block, for architectures that have no fused layers.

The model runs its own layers. Inside them, each module that matches one of our blocks runs that block: RMSNorm, the
gated MLP, linear layers with their adapters, attention, routed experts, and the gated delta net. All other modules run
their own code.

block_matching.py   which modules match
block_modules.py    what those modules then run, with experts.py and delta_net.py
block_autograd.py   how the blocks' hand-written backward passes join autograd
sharded_layers.py   how ZeRO-3's shards become a layer's weights
graphed_blocks.py   when the layers replay CUDA graphs, with block_graphs.py and graph_trial.py
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from zeroloop.distributed.context import DistContext
from zeroloop.ds_internals import stage3
from zeroloop.fast import block_matching, delta_net
from zeroloop.fast.block_autograd import BlockGroup
from zeroloop.fast.block_modules import BlockForward, BlockPass, LinearForward, MlpForward, NormForward, current_pass
from zeroloop.fast.blocks import Context
from zeroloop.fast.experts import ExpertsForward, find_experts
from zeroloop.fast.flat_parameters import FlatViews, flat_views, flatten_weights, optimizer_group_indices
from zeroloop.fast.linear import fuse_linears
from zeroloop.fast.lora import active_adapter
from zeroloop.fast.mlp import GatedMlp
from zeroloop.fast.operations import TorchOps
from zeroloop.fast.sharded_layers import ShardedLayers, why_layers_cannot_be_gathered
from zeroloop.memory.estimate import SEGMENT_ELEMENTS
from zeroloop.model.attention import Packing
from zeroloop.model.fusable import why_not_fusable
from zeroloop.model.log_prob_model import BlockReplacement, LogProbModel
from zeroloop.model.recurrent import convolution_of

# Linear layers that read the same input, and so can share a matmul.
SIBLINGS = (("q_proj", "k_proj", "v_proj"), delta_net.INPUT_PROJECTIONS)
# A linear layer without an adapter gets a block only under these names. Others, such as routers, may never be called:
# their parent reads their weight.
OUTPUT_PROJECTIONS = ("o_proj", "out_proj")


def fuse_blocks(model: LogProbModel, optimizer: torch.optim.Optimizer, ops: TorchOps) -> None:
    """Give the model whichever blocks match its modules, and flat parameters for their weights."""
    if not why_not_fusable(model.base.config):  # what kept it from its fused layers, such as a hook, holds here too
        return
    why_not = model.why_not
    if why_not.packing:
        why_not.fused_blocks = "the probe that admits them needs sequence packing"
        return

    delta_nets = [module for module in model.decoder.modules() if delta_net.is_qwen_delta_net(module)]
    if delta_nets:
        why_not.delta_net_kernels = why_not.kernels or model.dist.first_not_none(delta_net.why_no_kernels(delta_nets))

    blocks = FusedBlocks(model.decoder, ops)
    if not model.sharded:
        blocks.add_weight_blocks(optimizer)
    elif blocks.layers:
        # With a reason, DeepSpeed gathers each module when it is called, so only blocks that call theirs can run.
        why_not.fused_blocks = why_layers_cannot_be_gathered(model, blocks.layers)
        if not why_not.fused_blocks:
            blocks.add_sharded_weight_blocks(optimizer, model.dist)
    if not why_not.delta_net_kernels:
        blocks.add_delta_net_kernels(delta_nets)
    if not why_not.kernels:
        blocks.forwards += find_experts(model.decoder)
    if not blocks.forwards and not blocks.sharded_layers and why_not.kernels:
        return

    for forward in blocks.forwards:
        forward.install()
    model.blocks = blocks
    if blocks.sharded_layers:
        why_not.fused_blocks = blocks.sharded_layers.probe(model, with_images=False)
    elif model.sharded:
        return  # its layers cannot run yet, and `finish_setup` probes them
    else:
        why_not.fused_blocks = model.probe_current_path(with_images=False, backward=True)
    blocks.is_probed = True

    if why_not.fused_blocks:
        model.blocks = None
        for forward in blocks.forwards:
            forward.remove()
    elif blocks.sharded_layers:
        blocks.sharded_layers.install()
        model.flat_parameters.extend(blocks.sharded_layers.flatten(optimizer))
    else:
        model.flat_views = blocks.flatten(optimizer)
        model.flat_parameters.extend(model.flat_views)


class FusedBlocks(BlockReplacement):
    def __init__(self, decoder: nn.Module, ops: TorchOps) -> None:
        self.decoder = decoder
        self.ops = ops
        self.layers = [module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer)]
        self.sharded_layers: ShardedLayers | None = None
        self.forwards: list[BlockForward] = []
        self.groups: list[BlockGroup] = []
        self.lora_layers: list[LoraLayer] = []
        self.has_dropout = False
        self.has_weights = False
        self.is_probed = False
        self.has_delta_net_kernels = False
        self.fuses_mlp_adapters = False

    @property
    def kinds(self) -> list[str]:
        return list(dict.fromkeys(forward.kind for forward in self.forwards))

    def add_weight_blocks(self, optimizer: torch.optim.Optimizer, group_by_layer: bool = False) -> None:
        trained_elements = sum(weight.numel() for weight in self.decoder.parameters() if weight.requires_grad)
        finder = BlockFinder(self.decoder, optimizer)
        for layer in self.layers:
            # All of a group's gradients are in memory at once, so a large model gets one group for each layer.
            if not self.groups or group_by_layer or trained_elements > SEGMENT_ELEMENTS:
                self.groups.append(BlockGroup())
            self.forwards += finder.find_inside(layer, self.groups[-1])

        modules = [part for forward in self.forwards for part in forward.module.modules()]
        self.lora_layers = [module for module in modules if isinstance(module, LoraLayer)]
        self.has_dropout = any(active_adapter(module).dropout_p for module in self.lora_layers)
        self.has_weights = bool(self.forwards)
        mlps = [forward.mlp for forward in self.forwards if isinstance(forward, MlpForward)]
        self.fuses_mlp_adapters = all(mlp.fuses_adapters for mlp in mlps)

    def add_sharded_weight_blocks(self, optimizer: torch.optim.Optimizer, dist: DistContext) -> None:
        stage3.shard_remaining(parameter for layer in self.layers for parameter in layer.parameters())
        self.add_weight_blocks(optimizer, group_by_layer=True)
        self.sharded_layers = ShardedLayers(self.layers, self.groups, dist)

    def add_delta_net_kernels(self, delta_nets: list[nn.Module]) -> None:
        self.forwards += [delta_net.DeltaNetForward(module) for module in delta_nets]
        self.has_delta_net_kernels = bool(delta_nets)

    def turn_off_kernels(self) -> None:
        """Experts and delta nets have blocks only for their kernels' sake, so they run their own code again."""
        self.ops = TorchOps()
        self.has_delta_net_kernels = False
        for forward in list(self.forwards):
            if isinstance(forward, ExpertsForward | delta_net.DeltaNetForward):
                forward.remove()
                self.forwards.remove(forward)

    def flatten(self, optimizer: torch.optim.Optimizer) -> FlatViews:
        """Replace the blocks' trained parameters in `optimizer` by flat ones."""
        views: FlatViews = {}
        for group in self.groups:
            group.flat_parameters = flatten_weights(group.weights, optimizer)
            views |= flat_views(group.flat_parameters, group.weights)
        return views

    def refresh_views(self) -> None:
        if self.sharded_layers:
            self.sharded_layers.take_over_from_engine()
            return
        for group in self.groups:
            for weight in group.weights:
                weight.refresh_views()

    @contextmanager
    def active(self, packing: Packing | None) -> Iterator[BlockPass]:
        if packing:
            packing.choose_kernel = self.ops.attention_kernel
        context = Context(
            ops=self.ops,
            packing=packing,  # type: ignore[arg-type]  # only the fused layers' attention reads it
            rope_tables={},
            token_keys=None,
            lora_enabled=bool(self.lora_layers) and not self.lora_layers[0].disable_adapters,
            selective_recompute=False,
            is_first_tile=False,  # a module may be called several times, so every gradient is added to its buffer
        )
        block_pass = BlockPass(context, uses_dropout=self.has_dropout and self.decoder.training)
        reset_token = current_pass.set(block_pass)
        try:
            yield block_pass
        finally:
            current_pass.reset(reset_token)


class BlockFinder:
    """Walks down from a layer, and builds a block for each module that matches one."""

    def __init__(self, decoder: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.group_indices = optimizer_group_indices(optimizer)
        self.generator = torch.Generator().manual_seed(0)  # for the feature keys of LoRA's dropout
        uses = Counter(weight for _, weight in decoder.named_parameters(remove_duplicate=False))
        self.shared_weights = {weight for weight, count in uses.items() if count > 1}

    def find_inside(self, parent: nn.Module, group: BlockGroup) -> Iterator[BlockForward]:
        if convolution_of(parent) and not delta_net.is_qwen_delta_net(parent):
            return  # a Mamba mixer hands its children's weights straight to its kernels

        # Routed experts see other tokens than the micro-batch's, and sometimes none.
        children = {name: child for name, child in parent.named_children() if name != "experts"}
        linears = {
            name: child
            for name, child in children.items()
            if block_matching.is_plain_linear(child) and self.owns_its_weights(child)
        }
        for names in SIBLINGS:
            yield from self.linear_blocks([linears.pop(name) for name in names if name in linears], group)
        for name, linear in linears.items():
            if isinstance(linear, LoraLayer) or name in OUTPUT_PROJECTIONS:
                yield from self.linear_blocks([linear], group)

        for child in children.values():
            if not isinstance(child, BaseTunerLayer | AuxiliaryTrainingWrapper):
                yield from self.find_at(child, group)

    def find_at(self, module: nn.Module, group: BlockGroup) -> Iterator[BlockForward]:
        if not self.owns_its_weights(module):
            yield from self.find_inside(module, group)
        elif activation := block_matching.gated_mlp_activation(module):
            mlp = GatedMlp(module, activation, self.group_indices, self.generator)
            yield MlpForward(module, mlp, group)
        elif (offset := block_matching.rms_norm_offset(module)) is not None:
            yield NormForward(module, offset, group)
        else:
            yield from self.find_inside(module, group)

    def linear_blocks(self, siblings: list[nn.Module], group: BlockGroup) -> list[LinearForward]:
        if not siblings:
            return []
        linear = fuse_linears(siblings, self.group_indices, self.generator)
        group.weights += linear.weights()
        return [LinearForward(module, siblings, linear, group) for module in siblings]

    def owns_its_weights(self, module: nn.Module) -> bool:
        return self.shared_weights.isdisjoint(module.parameters())
