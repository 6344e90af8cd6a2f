"""Estimating a training run's peak memory on one GPU.

    peak = model state + max(one micro-batch's forward and backward passes, the optimizer step)

Functions whose names end in `_bytes` return bytes. The others count elements of the compute dtype. The factors on the
activations are approximate: docs/memory.md compares the estimate with measured peaks. Layers that the formulas do not
describe come with `ModelShape.measured`, from measurement.py.
"""

from dataclasses import dataclass
from importlib.util import find_spec

from zeroloop.config.ds_config import BUCKET_ELEMENTS, DsConfig, offloads, zero_stage
from zeroloop.config.settings import Settings
from zeroloop.ds_internals.streamed_adam import STREAMED_CHUNK_ELEMENTS, STREAMED_CHUNKS_IN_FLIGHT
from zeroloop.memory.optimizer_groups import SUB_GROUP_ELEMENTS
from zeroloop.model.attention import LONG_MAX_HEAD_DIM, MAX_FLASH_HEAD_DIM
from zeroloop.model.fusable import uses_dora
from zeroloop.model.inspection import MeasuredLayers, ModelShape
from zeroloop.model.recomputation import MemoryPlan
from zeroloop.model.tiled_attention import TILE_SCORES

# Sizes that the fused layers use, and that the estimate must therefore know.
TILE_TOKENS = 4096  # a checkpointed layer runs its MLP on this many tokens at a time
GATE_RANK = 32  # up to this rank, the MLP's LoRA matmuls are fused into its activation's kernel
SEGMENT_ELEMENTS = 2**29  # with more trained weights than this, DeepSpeed gets the gradients one layer at a time

NF4_BYTES = 0.52  # for each weight: half a byte, and its share of the quantization scales

# What a recurrent block saves for each token, in multiples of `LayerWidths.recurrent`.
SAVED_BY_DELTA_NET_KERNELS = 3
SAVED_BY_TORCH_SCAN = 20  # it keeps every intermediate result, in fp32

OWN_LAYER_MARGIN = 1.04  # a model's own layers also save small tensors that no formula lists, such as a router's


@dataclass(frozen=True)
class TrainingLayout:
    """How the model's state is sharded and offloaded, and which implementation its layers use."""

    world_size: int = 1
    stage: int = 1  # of ZeRO
    offload_optimizer: bool = False
    offload_parameters: bool = False
    element_bytes: int = 2  # of the compute dtype, which the weights and activations have
    optimizer_element_bytes: int = 4  # of the master weights, the accumulated gradients and Adam's moments
    quantized: bool = False  # the frozen linear layers are in 4 bits
    lora_dropout: bool = False
    fused: bool = True  # the fused layers run, and not Transformers' own
    kernels: bool = True  # the fused layers use Triton kernels, and not plain torch
    cuda_graphs: bool = False
    whole_logits: bool = False  # the padded path has no chunked head, and computes the logits of all tokens
    fuses_mlp_adapters: bool = False  # see GATE_RANK; the activation's output is then not saved
    fused_blocks: bool = False  # Transformers' own layers run, with fused norms, MLPs and linear layers in them
    delta_net_kernels: bool = False  # gated delta nets use fla-core, and not a scan in plain torch

    @classmethod
    def of(
        cls, ds_config: DsConfig, settings: Settings, world_size: int, fused: bool, shape: ModelShape | None = None
    ) -> "TrainingLayout":
        """The layout as far as it is known before the model is loaded. `fused` says whether it can be fused."""
        stage = max(1, zero_stage(ds_config))  # stage 0 is run as stage 1
        padded = settings.reference_mode or (shape is not None and shape.padded)
        is_lora = settings.finetuning_type == "lora"
        targets = set(settings.lora_target)
        adapts_whole_mlp = targets <= {"all", "all-linear"} or targets >= {"gate_proj", "up_proj", "down_proj"}
        return cls(
            world_size=world_size,
            stage=stage,
            offload_optimizer=offloads(ds_config, "optimizer"),
            offload_parameters=stage == 3 and offloads(ds_config, "param"),
            element_bytes=4 if settings.precision == "fp32" else 2,
            optimizer_element_bytes=2 if settings.optimizer_precision == "bf16" else 4,
            quantized=shape.in_4bit if shape else bool(settings.quantization_bit),
            lora_dropout=is_lora and settings.lora_dropout > 0,
            fused=fused,
            whole_logits=padded,
            fused_blocks=settings.fast_paths and not fused and not padded and not uses_dora(settings),
            delta_net_kernels=settings.fast_paths and settings.precision != "fp32" and find_spec("fla") is not None,
            fuses_mlp_adapters=is_lora and adapts_whole_mlp and settings.lora_rank <= GATE_RANK,
        )


def peak_bytes(shape: ModelShape, layout: TrainingLayout, plan: MemoryPlan, target_fraction: float = 1.0) -> float:
    """The estimate. `target_fraction` is the fraction of the tokens that are targets."""
    micro_batch = micro_batch_bytes(shape, layout, plan, target_fraction)
    optimizer_step = optimizer_step_bytes(shape, layout)
    # CUDA graphs keep a private memory pool, so with them the optimizer step cannot reuse the activations' memory.
    # Nor can an offloaded step, whose chunks come from the pools of other streams.
    reuses_memory = not layout.cuda_graphs and not layout.offload_optimizer
    transient = max(micro_batch, optimizer_step) if reuses_memory else micro_batch + optimizer_step
    return model_state_bytes(shape, layout) + transient


# The model state, which does not depend on the micro-batch


def model_state_bytes(shape: ModelShape, layout: TrainingLayout) -> float:
    weights = weight_bytes(shape, layout)
    master_weights = master_weight_bytes(shape, layout)
    moments = moment_bytes(shape, layout)
    gradients = gradient_bytes(shape, layout)
    return weights + master_weights + moments + gradients


def all_weight_bytes(shape: ModelShape, layout: TrainingLayout) -> float:
    """Before any sharding."""
    all_weights: float = layout.element_bytes * shape.parameters
    if layout.quantized:
        all_weights -= (layout.element_bytes - NF4_BYTES) * (shape.linear - shape.expert_parameters)
    return all_weights


def loading_bytes(shape: ModelShape, layout: TrainingLayout) -> float:
    """Transformers cannot shard a model while it (de)quantizes it, so each GPU holds all weights for a moment."""
    return all_weight_bytes(shape, layout) if shape.loads_whole else 0


def weight_bytes(shape: ModelShape, layout: TrainingLayout) -> float:
    all_weights = all_weight_bytes(shape, layout)
    if layout.stage < 3:
        return all_weights

    shard = 0 if layout.offload_parameters else all_weights / layout.world_size
    # Gathered at one time: the layer that runs, the one that is prefetched, and the embeddings or the LM head.
    # Fused layers and blocks also have a buffer that receives the other ranks' shards.
    gathered_layers = 3 if (layout.fused or layout.fused_blocks) and layout.world_size > 1 else 2
    gathered_elements = gathered_layers * shape.linear / shape.layers + shape.embedding_parameters
    return shard + layout.element_bytes * gathered_elements


def master_weight_bytes(shape: ModelShape, layout: TrainingLayout) -> float:
    if layout.offload_optimizer:
        return 0
    # With bf16 optimizer state on one rank, the fast step uses the model's weights as the master weights.
    all_in_16_bits = layout.optimizer_element_bytes == 2 and layout.element_bytes == 2
    if all_in_16_bits and layout.world_size == 1 and layout.fused and layout.stage < 3:
        return 0
    shard_elements = shape.trained / layout.world_size
    return layout.optimizer_element_bytes * shard_elements


def moment_bytes(shape: ModelShape, layout: TrainingLayout) -> int:
    """This rank's shard of Adam's two moments. They are not allocated until the first optimizer step."""
    if layout.offload_optimizer:
        return 0
    return 2 * layout.optimizer_element_bytes * shape.trained // layout.world_size


def gradient_bytes(shape: ModelShape, layout: TrainingLayout) -> float:
    """DeepSpeed's buffers, in which gradients are accumulated and reduced."""
    if layout.stage == 1:  # which does not shard them
        return layout.optimizer_element_bytes * shape.trained

    on_the_host = layout.stage == 3 and layout.offload_optimizer
    shard_elements = 0 if on_the_host else shape.trained / layout.world_size
    if layout.stage == 2 and layout.optimizer_element_bytes == layout.element_bytes and not layout.offload_optimizer:
        shard_elements = shape.trained  # it then keeps whole each parameter that reaches into its shard
    reduce_buckets = 2 * layout.element_bytes * BUCKET_ELEMENTS  # one is filled while the other is being reduced
    return layout.optimizer_element_bytes * shard_elements + reduce_buckets


# One micro-batch


def micro_batch_bytes(shape: ModelShape, layout: TrainingLayout, plan: MemoryPlan, target_fraction: float) -> float:
    """The peak of one micro-batch's forward and backward passes."""
    saved = saved_activations(shape, layout, plan)
    layer = layer_workspace(shape, layout, plan) + unaccumulated_gradients(shape, layout)
    head = head_workspace(shape, layout, plan, target_fraction)
    if layout.cuda_graphs and not layout.fused:  # evaluation runs the model's own layers outside the graphs' pool
        head = max(head, saved_per_layer(shape, layout, plan))
    # The head and a layer never run at the same time, but the head cannot reuse the private pool of a CUDA graph.
    workspace = layer + head if layout.cuda_graphs else max(layer, head)
    language_model = saved + workspace

    # The tower's forward pass comes before the language model saves anything, and its backward pass after the language
    # model has freed it all. So only the tower's saved activations add to the language model's.
    tower_saved = plan.tokens * shape.tower_saved
    tower_peak = plan.tokens * shape.tower_peak
    return layout.element_bytes * (tower_saved + max(language_model, tower_peak))


def saved_per_layer(shape: ModelShape, layout: TrainingLayout, plan: MemoryPlan) -> float:
    """What one layer without gradient checkpointing saves for the backward pass. Where layers differ, the mean."""
    if layout.fused or not shape.measured:
        per_token = saved_per_token(shape, layout, plan.selective_recompute)
        return plan.tokens * (per_token + joined_attention_output(shape, layout, plan))
    saved = shape.measured.saved_with_blocks if layout.fused_blocks else shape.measured.saved
    return saved.at(plan.tokens) / layout.element_bytes


def joined_attention_output(shape: ModelShape, layout: TrainingLayout, plan: MemoryPlan) -> int:
    """Long rows go through SDPA one by one. Each call saves its output, and o_proj saves the outputs joined."""
    takes_rows_alone = plan.several_long_rows and not layout.cuda_graphs and shape.head_size <= LONG_MAX_HEAD_DIM
    return shape.q_dim if layout.fused and takes_rows_alone else 0


def saved_per_token(shape: ModelShape, layout: TrainingLayout, selective_recompute: bool) -> float:
    """The same by formula, for each token."""
    if not layout.fused:
        return OWN_LAYER_MARGIN * saved_by_own_layer(shape, layout)

    hidden = shape.hidden
    attention = 2 * (shape.q_dim + shape.kv_dim)  # the query, the key, the value and attention's output
    # The inputs of Gemma's extra norms: after attention and after the MLP, and on the query and the key.
    extra_norms = 2 * hidden + shape.q_dim + shape.kv_dim if shape.sandwich_norms else 0
    norm_inputs = 2 * hidden
    gate_and_up = 2 * shape.intermediate
    always_saved = norm_inputs + attention + gate_and_up + extra_norms
    if selective_recompute:
        return always_saved
    norm_outputs = 2 * hidden
    activation_output = 0 if layout.fuses_mlp_adapters else shape.intermediate
    return always_saved + norm_outputs + activation_output


def saved_by_own_layer(shape: ModelShape, layout: TrainingLayout) -> float:
    """The same for one of Transformers' own layers, with or without fused blocks in it."""
    widths = shape.widths
    # The query, the key, the value and the output. An output gate adds its sigmoid, and the gated output.
    attention = 2 * (widths.q_dim + widths.kv_dim + widths.attention_gate)
    if shape.recomputing_experts and not layout.whole_logits:
        experts = shape.hidden + 2 * widths.routed_mlp  # their input, and gate and up
    else:  # each routed token's input and output, and what an MLP saves
        experts = 2 * widths.routed_tokens * shape.hidden + 4 * widths.routed_mlp
    recurrent = widths.recurrent * (SAVED_BY_DELTA_NET_KERNELS if layout.delta_net_kernels else SAVED_BY_TORCH_SCAN)

    if layout.fused_blocks:
        norms = widths.norms + 2 * shape.hidden  # their inputs, and the outputs that linear layers read
        mlp = (2 if layout.fuses_mlp_adapters else 3) * widths.mlp
        return norms + attention + mlp + experts + recurrent + widths.side_linears

    norms = 4 * widths.norms  # they work in fp32, so autograd saves about four times their input
    mlp = 4 * widths.mlp  # gate, up, the activated gate, and its product with up
    # With dropout, each of the seven adapters saves its own copy of its input, and a mask of half that size.
    dropout = 1.5 * (6 * shape.hidden + widths.mlp) if layout.lora_dropout else 0
    return norms + attention + mlp + experts + recurrent + widths.side_linears + dropout


def saved_activations(shape: ModelShape, layout: TrainingLayout, plan: MemoryPlan) -> float:
    """What all layers together have saved at the end of the forward pass."""
    plain_layers = shape.layers - plan.recomputed_layers
    in_plain_layers = plain_layers * saved_per_layer(shape, layout, plan)

    # A checkpointed layer saves only its input. If those are offloaded, two at most are on the GPU, in transit.
    checkpointed_inputs = min(plan.recomputed_layers, 2) if plan.offload_inputs else plan.recomputed_layers
    hidden_states = (checkpointed_inputs + 2) * shape.hidden  # also the embeddings and the last layer's output
    final_norm = 0 if layout.fused else 3 * shape.hidden  # Transformers' own saves its input in fp32
    return in_plain_layers + plan.tokens * (hidden_states + final_norm)


def layer_workspace(shape: ModelShape, layout: TrainingLayout, plan: MemoryPlan) -> float:
    """The temporary tensors of one layer's backward pass, with its recomputation."""
    tokens = plan.tokens
    hidden = shape.hidden
    intermediate = shape.intermediate
    per_token = saved_per_token(shape, layout, plan.selective_recompute)
    all_checkpointed = plan.recomputed_layers == shape.layers
    runs_mlp_in_tiles = layout.fused and all_checkpointed
    mlp_tokens = min(tokens, TILE_TOKENS) if runs_mlp_in_tiles else tokens

    # The gradients of attention's inputs and output, and the kernel's fp32 accumulator.
    attention_backward = tokens * (2 * hidden + 6 * shape.q_dim)
    if runs_mlp_in_tiles:
        recomputed = tokens * (per_token - 2 * intermediate)  # gate and up exist for one tile only
        mlp_backward = 5 * mlp_tokens * intermediate  # that tile's activations and their gradients
    else:
        # Unless all layers are checkpointed, a recomputed layer reuses the memory that a later, plain layer has freed.
        recomputed = tokens * per_token if all_checkpointed else 0
        mlp_backward = tokens * (3 * hidden + 2 * intermediate)
    # The gradients of the routed tokens' inputs and outputs, and of the activation's parts.
    experts_backward = tokens * (2 * shape.widths.routed_tokens * hidden + 6 * shape.widths.routed_mlp)
    if shape.head_size > MAX_FLASH_HEAD_DIM:  # a tile's scores, their softmax and both gradients, in fp32
        attention_backward += 4 * TILE_SCORES * 4 // layout.element_bytes
    backward: float = max(attention_backward, mlp_backward, experts_backward)
    if shape.measured and not layout.fused:
        recomputed = recomputed_by_measured_layer(shape, shape.measured, layout, plan)
        # The gradients on both sides of the operation that made the largest tensor, such as eager attention's softmax.
        backward = max(backward, 2 * shape.measured.largest_tensor.at(tokens) / layout.element_bytes)
    workspace = recomputed + backward

    if (layout.fused or layout.fused_blocks) and not layout.kernels:
        workspace += 4 * intermediate * mlp_tokens  # plain torch materializes what a kernel keeps in registers
    if layout.quantized:
        # gate_proj and up_proj, dequantized and then joined, or one projection of all experts with its fp32 scales
        workspace += max(4 * hidden * intermediate, 1.1 * shape.largest_4bit_experts)
    return workspace


def recomputed_by_measured_layer(
    shape: ModelShape, measured: MeasuredLayers, layout: TrainingLayout, plan: MemoryPlan
) -> float:
    """What recomputing the heaviest layer adds to the memory that the later, plain layers have freed by then."""
    if not plan.recomputed_layers:
        return 0
    heaviest = measured.heaviest_layer_with_blocks if layout.fused_blocks else measured.heaviest_layer
    freed = (shape.layers - plan.recomputed_layers) * saved_per_layer(shape, layout, plan)
    return max(0, heaviest.at(plan.tokens) / layout.element_bytes - freed)


def unaccumulated_gradients(shape: ModelShape, layout: TrainingLayout) -> int:
    """Weight gradients that the backward pass has computed, and DeepSpeed has not yet added to its own buffers."""
    head = shape.trained_head_parameters
    all_layers = max(0, shape.trained - head)
    is_fused = layout.fused or layout.fused_blocks
    handed_over_at_once = is_fused and layout.stage < 3 and all_layers <= SEGMENT_ELEMENTS
    layers = all_layers if handed_over_at_once else all_layers // shape.layers
    copies = 2 if layout.cuda_graphs else 1  # a graph writes to a static buffer, from which the gradient is copied
    if layout.stage == 3:  # it reorders a layer's gradient by rank, and casts the reduced shard to fp32
        copies += 3
    return layers * copies + head


def head_workspace(shape: ModelShape, layout: TrainingLayout, plan: MemoryPlan, target_fraction: float) -> float:
    """The temporary tensors of the LM head and the loss."""
    if layout.whole_logits:
        copies = 1 + 8 / layout.element_bytes  # the logits, and two fp32 copies in the cross-entropy
        return plan.tokens * shape.vocab_size * copies

    targets = target_fraction * plan.tokens
    chunk_logits = min(targets * shape.vocab_size, plan.chunk_logits)
    hidden_states = 6 * targets * shape.hidden  # those at the targets, and their gradients, partly in fp32
    weight_gradient = shape.trained_head_parameters
    return chunk_logits + hidden_states + weight_gradient


# The optimizer step


def optimizer_step_bytes(shape: ModelShape, layout: TrainingLayout) -> float:
    """What `engine.step` allocates for a moment: copies of the largest piece of the gradient."""
    if layout.offload_optimizer and layout.stage == 2:  # the master weights and both moments of the streamed chunks
        streamed_elements = min(shape.trained / layout.world_size, STREAMED_CHUNKS_IN_FLIGHT * STREAMED_CHUNK_ELEMENTS)
        return 3 * 4 * streamed_elements
    if layout.offload_optimizer:
        return 0
    largest_piece = max(shape.trained_head_parameters, min(shape.trained, SEGMENT_ELEMENTS))
    if layout.stage == 3:  # it joins a sub-group's gradients in fp32, and casts one parameter's to fp64 for the norm
        largest_shard = max(shape.trained_head_parameters, shape.trained / shape.layers) / layout.world_size
        return max(4 * min(shape.trained / layout.world_size, SUB_GROUP_ELEMENTS + largest_shard), 8 * largest_shard)
    is_16_bit_zero1 = layout.stage == 1 and layout.element_bytes == 2
    if is_16_bit_zero1 and layout.world_size == 1 and (layout.fused or layout.fused_blocks):
        return 0  # on one rank, the fast step skips the reduction, and copies nothing
    if is_16_bit_zero1 and layout.optimizer_element_bytes == 4:
        return (4 + 2) * largest_piece  # it is flattened in fp32, and then cast to 16 bits for the all-reduce
    return 8 * largest_piece / layout.world_size  # this rank's shard is cast to fp64 for the gradient norm
