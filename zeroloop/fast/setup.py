"""Turning the fast paths on. Each applies only where it can, and otherwise leaves its reason in `model.why_not`."""

from functools import partial

import torch
from deepspeed import DeepSpeedEngine

from zeroloop.config import Settings
from zeroloop.ds_internals import offloaded_step, optimizer_step, stage3
from zeroloop.fast import vision_tower
from zeroloop.fast.by_block import FusedBlocks, fuse_blocks
from zeroloop.fast.decoder import FusedDecoder
from zeroloop.fast.graphed_blocks import GraphedBlocks
from zeroloop.fast.module_checks import why_modules_cannot_be_fused
from zeroloop.fast.operations import TorchOps
from zeroloop.fast.sharded_decoder import ShardedDecoder
from zeroloop.fast.sharded_layers import ShardedLayers
from zeroloop.memory.search import why_blocks_get_no_graphs
from zeroloop.model.fusable import why_not_fusable
from zeroloop.model.log_prob_model import LogProbModel
from zeroloop.model.probe import describe

WORTH_A_WARM_UP = 50_000  # tokens; a shorter run ends before compiling kernels and capturing graphs have paid off


def fuse_layers(model: LogProbModel, optimizer: torch.optim.Optimizer, total_tokens: int) -> None:
    """Replace the decoder's layers by fused ones, and their parameters in `optimizer` by a few flat ones.

    The layers and the head's softmax use Triton kernels where those apply. Call it before `deepspeed.initialize`.
    """
    why_not = model.why_not
    no_warm_up = why_no_warm_up(model.dist.device, total_tokens)
    # Ranks that chose differently would plan different micro-batches and hang, so one rank's reason holds for all.
    why_not.kernels = model.dist.first_not_none(no_warm_up or why_no_kernels(model.dist.device, model.base.dtype))
    ops = TorchOps()
    if not why_not.kernels:
        from zeroloop.fast.kernels.cross_entropy import score_in_triton
        from zeroloop.fast.kernels.operations import TritonOps

        ops = TritonOps()
        model.head.kernel = score_in_triton

    why_not.fused_layers = why_no_fused_layers(model)
    if not why_not.fused_layers:
        if model.sharded:
            decoder: FusedDecoder = ShardedDecoder(model.decoder, optimizer, ops, model.dist)
        else:
            decoder = FusedDecoder(model.decoder, optimizer, ops)
        model.fused = decoder
        why_not.fused_layers = probe_fused_layers(model)
        if why_not.fused_layers and not why_not.kernels:  # a kernel may be at fault, such as one that does not compile
            decoder.turn_off_kernels()
            if not probe_fused_layers(model):
                model.turn_off_kernels(why_not.fused_layers)
                why_not.fused_layers = None
        if why_not.fused_layers:
            model.fused = None
        else:
            model.flat_views = decoder.flatten(optimizer)
            model.flat_parameters.extend(decoder.flat_parameters())
    if not model.fused:
        fuse_blocks(model, optimizer, ops)
    if isinstance(model.blocks, FusedBlocks):
        why_not.cuda_graphs = no_warm_up or why_blocks_get_no_graphs(model.shape, model.sharded)
        if not why_not.cuda_graphs:
            model.replay = GraphedBlocks(model, model.blocks)
    else:
        why_not.cuda_graphs = why_not.fused_layers or no_warm_up


def probe_fused_layers(model: LogProbModel) -> str | None:
    """How they differ from the model's own layers, or fail, on any rank."""
    if not isinstance(model.fused, ShardedDecoder):
        return model.probe_current_path(backward=True)
    return model.fused.own_layers.probe(model)


def speed_up_step(engine: DeepSpeedEngine, settings: Settings) -> None:
    """Replace DeepSpeed's optimizer step by one with no host sync and fewer passes over the gradient."""
    model: LogProbModel = engine.module
    if model.dist.world_size == 1:
        optimizer_step.skip_single_rank_reduction(engine, bf16_state=settings.optimizer_precision == "bf16")
    if sharded_layers := sharded_layers_of(model):
        stage3.stop_keeping_gathered(engine, [*sharded_layers.modules.parameters(), *model.flat_parameters])
        stage3.cache_module_walks(engine)
    if isinstance(model.fused, FusedDecoder) and settings.optimizer_precision == "bf16":
        model.fused.may_add_to_grad = partial(optimizer_step.is_accumulating_in_grad, engine)
    offloaded_step.overlap_offloaded_step(engine)
    model.why_not.async_step = optimizer_step.remove_host_sync(engine)
    if not model.why_not.kernels:
        from zeroloop.fast.kernels.optimizer import accumulate, replace_adamw_step

        replace_adamw_step(engine.basic_optimizer)
        optimizer_step.replace_gradient_accumulation(engine, accumulate)


def sharded_layers_of(model: LogProbModel) -> ShardedLayers | None:
    """None unless the fast paths gather the model's layers in DeepSpeed's place."""
    if isinstance(model.fused, ShardedDecoder):
        return model.fused.own_layers
    return model.blocks.sharded_layers if isinstance(model.blocks, FusedBlocks) else None


@torch.no_grad()
def speed_up_vision_tower(model: LogProbModel) -> None:
    """Give Qwen's vision tower its shortcuts. Call it after `model.finish_setup`."""
    if model.vision and model.sees_images and model.base.config.model_type in vision_tower.MODEL_TYPES:
        model.eval()
        vision_tower.use_shortcuts(model.base.get_encoder("image"), model.vision.features, model.vision.sample_pixels)
        model.train()


def why_no_warm_up(device: torch.device, total_tokens: int) -> str | None:
    """What rules out both kernels and CUDA graphs."""
    if device.type != "cuda":
        return "there is no GPU"
    if total_tokens < WORTH_A_WARM_UP:
        return "the run is too short to repay their warm-up"
    return None


def why_no_kernels(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype == torch.float32 or torch.cuda.get_device_capability(device) < (8, 0):
        return "they need 16 bits on Ampere or later"
    try:
        from zeroloop.fast.kernels.self_check import launch_kernels_outside_layers
    except ImportError as error:
        return f'{error.name} is missing: pip install ".[kernels]"'
    try:  # Triton builds its launcher with the C compiler, which a slim image lacks
        launch_kernels_outside_layers(device, dtype)
    except Exception as error:
        return f"Triton cannot run here: {describe(error)}"
    return None


def why_no_fused_layers(model: LogProbModel) -> str | None:
    reason = model.why_not.packing or why_not_fusable(model.base.config) or why_modules_cannot_be_fused(model.decoder)
    if model.sharded and not reason:
        return stage3.why_shards_cannot_be_read(model.decoder.layers)
    return reason
