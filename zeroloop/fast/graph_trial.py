"""Finding out whether a model's own layers can be replayed as CUDA graphs.

A replay repeats the kernels of the capture, with the values that Python had then. So the layers must not read the GPU's
results, draw random numbers on the host, or use the sequences' lengths.
"""

import gc
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate

import torch
from torch import Tensor, nn

from zeroloop.fast.block_graphs import BlockGraphRunner, OwnLayers, StaticPasses
from zeroloop.fast.block_modules import ReplacedForward
from zeroloop.fast.delta_net import DeltaNetForward
from zeroloop.fast.experts import ExpertsForward
from zeroloop.fast.module_checks import has_hooks, is_patched
from zeroloop.model.attention import Packing
from zeroloop.model.probe import GRAD_TOLERANCE_16BIT, HIDDEN_TOLERANCE_16BIT, describe, differs
from zeroloop.model.recurrent import convolution_of

TRIAL_TOKENS = 256
CAPTURED_LENGTHS = [100, 7, 70]
REPLAYED_LENGTHS = [30, 129, 2, 95]  # they need no padding, so the replay rounds as the eager pass does


def why_modules_cannot_be_captured(root: nn.Module) -> str | None:
    for name, module in root.named_modules():
        forward = vars(module).get("forward")
        if convolution_of(module) and not isinstance(forward, DeltaNetForward):
            return "its recurrent blocks take each row alone"
        if name.rpartition(".")[2] == "experts" and not isinstance(forward, ExpertsForward):
            return "its experts do not use the kernels"
        if has_hooks([module]) or (is_patched(module) and not isinstance(forward, ReplacedForward)):
            return f"{name or 'the model'} is hooked or patched"
    return None


def why_replay_differs(layers: OwnLayers, position_ids: Tensor) -> str | None:
    """`position_ids` is any micro-batch's, for its shape and device."""
    device = position_ids.device
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            return try_replay(layers, position_ids)
    except Exception as error:  # the model's code can fail in any way where it misses the sequences' lengths
        return f"its layers cannot be captured: {describe(error)}"
    finally:
        gc.collect()  # destroying the trial's graphs in the middle of a later capture would fail that


@torch.no_grad()
def draws_random_numbers(layers: OwnLayers, like_position_ids: Tensor) -> bool:
    """Whether a forward pass moves the device's generator on, as any dropout does."""
    device = like_position_ids.device
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        input_ids, position_ids, packing = random_micro_batch(layers, like_position_ids, REPLAYED_LENGTHS)
        torch.manual_seed(0)
        first_number = torch.rand([], device=device)
        torch.manual_seed(0)
        with layers.activate_blocks(packing):
            layers.run(input_ids, position_ids, packing)
        return not torch.equal(torch.rand([], device=device), first_number)


def random_micro_batch(
    layers: OwnLayers, like_position_ids: Tensor, lengths: list[int]
) -> tuple[Tensor, Tensor, Packing]:
    """Its token ids, its position ids and its packing."""
    device = like_position_ids.device
    vocab_size = layers.decoder.config.vocab_size
    input_ids = torch.randint(vocab_size // 4, vocab_size // 2, (1, sum(lengths)), device=device)
    packing = Packing(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device), max(lengths), lengths)
    position_ids = packing.position_ids(sum(lengths)).to(like_position_ids.dtype)
    return input_ids, position_ids.expand(*like_position_ids.shape[:-1], -1), packing


def try_replay(layers: OwnLayers, like_position_ids: Tensor) -> str | None:
    captured = random_micro_batch(layers, like_position_ids, CAPTURED_LENGTHS)
    input_ids, position_ids, packing = random_micro_batch(layers, like_position_ids, REPLAYED_LENGTHS)
    eager = StaticPasses(layers, position_ids, TRIAL_TOKENS, TRIAL_TOKENS)
    eager.input_ids.copy_(input_ids)
    eager.position_ids.copy_(position_ids)

    # A capture that fails can leave CUDA unusable, so the usual causes are looked for without one.
    host_random_state = torch.get_rng_state()
    with host_syncs_raise():
        eager.forward(TRIAL_TOKENS, Packing(packing.cu_seqlens, packing.max_seqlen, None))
        eager.backward()
    if not torch.equal(host_random_state, torch.get_rng_state()):
        return "its layers draw random numbers on the host"

    runner = BlockGraphRunner(layers, TRIAL_TOKENS, TRIAL_TOKENS)
    runner.load(*captured)
    graphs = runner.load(input_ids, position_ids, packing)
    if graphs is None:
        return "its layers cannot be captured"
    replayed = runner.passes

    torch.manual_seed(0)  # both draw the same dropout masks
    graphs.forward[0].replay()
    torch.manual_seed(0)
    eager.forward(TRIAL_TOKENS, packing)
    if differs(replayed.hidden, eager.hidden, HIDDEN_TOLERANCE_16BIT):
        return "its layers give a different result in a replay"

    replayed.hidden.copy_(eager.hidden.normal_())  # the buffer now holds a gradient
    graphs.backward[0].replay()
    eager.backward()
    grad_errors = torch.nn.utils.get_total_norm(replayed.grads[key].sub_(grad) for key, grad in eager.grads.items())
    if not grad_errors <= GRAD_TOLERANCE_16BIT * torch.nn.utils.get_total_norm(eager.grads.values()):
        return "its layers give different gradients in a replay"
    return None


@contextmanager
def host_syncs_raise() -> Iterator[None]:
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls this mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
