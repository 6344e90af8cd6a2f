"""What the fused layers need from ZeRO-3: each rank's shards, and flat parameters that are made of them.

ZeRO-3 pads every parameter to a multiple of the world size, and gives each rank one equal slice of it: its shard.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import deepspeed
import torch
from deepspeed import DeepSpeedEngine
from deepspeed.runtime.zero.partition_parameters import _init_external_params
from deepspeed.utils import set_z3_leaf_modules
from torch import Tensor, nn

from zeroloop.ds_internals.parameters import is_sharded

Members = Sequence[tuple[nn.Parameter, int]]  # the parameters in a flat one, with their shards' offsets in its shard


def local_shard(parameter: Tensor) -> Tensor:
    """This rank's shard: flat, and on the host if parameters are offloaded."""
    return cast(Any, parameter).ds_tensor


def all_gather(output: Tensor, own_part: Tensor) -> None:
    """It goes through DeepSpeed's backend, where it is timed with DeepSpeed's own collectives."""
    deepspeed.comm.all_gather_into_tensor(output, own_part, async_op=True).wait()


def why_shards_cannot_be_read(module: nn.Module) -> str | None:
    """The options under which `local_shard` is not simply a slice of the weight, to be gathered from all ranks."""
    parameters: list[Any] = [parameter for parameter in module.parameters() if is_sharded(parameter)]
    if not parameters:
        return "the model was not loaded in shards"
    if any(parameter.nvme_swapper is not None for parameter in parameters):
        return "the weights are offloaded to NVMe"
    if any(parameter.ds_zero_param_process_group is not None for parameter in parameters):
        return "zero_hpz_partition_size is set"
    if any(parameter.ds_tensor.dtype != parameter.dtype for parameter in parameters):
        return "DeepSpeed quantizes the weights' shards"
    return None


def shard_remaining(parameters: Iterable[nn.Parameter]) -> None:
    """Shard those that are not yet, such as adapters, like those that are. `deepspeed.initialize` would do the same."""
    parameters = list(parameters)
    sharded: Any = next(filter(is_sharded, parameters))
    sharded.convert_to_zero_parameters(param_list=parameters)


# Leaf modules


def gather_whole(model: nn.Module, classes: Iterable[type[nn.Module]]) -> None:
    """Make ZeRO-3 gather each module of these classes at once, whichever of its parts then run, and however often."""
    for module in set_z3_leaf_modules(model, list(classes)):
        module.register_forward_pre_hook(require_input_grad)


def require_input_grad(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """ZeRO-3 reduces a leaf module's gradients when its input's gradient arrives.

    If the input needs none, as in LoRA's first layer, it does so before they have been computed, and crashes.
    """
    if not args or args[0].requires_grad or not torch.is_grad_enabled():
        return None
    if not any(parameter.requires_grad for parameter in module.parameters()):
        return None
    return args[0].detach().requires_grad_(), *args[1:]


# Flat parameters


def flat_parameter_of(members: Members, size: int) -> nn.Parameter:
    """A sharded parameter of `size` elements. On each rank, its shard holds the members' shards and otherwise zeros."""
    first, _ = members[0]
    flat = nn.Parameter(first.data.new_zeros(size))
    shard_remaining([first, flat])
    for member, offset in members:
        shard = local_shard(member)
        local_shard(flat)[offset : offset + len(shard)] = shard
    vars(flat)["members"] = members
    share_shard_with_members(flat)
    return flat


def members_of(parameter: nn.Parameter) -> Members:
    """A parameter that is not flat is its own only member."""
    return vars(parameter).get("members", [(parameter, 0)])


def share_shard_with_members(flat: nn.Parameter) -> None:
    """Make the members' shards views of the flat one. They then follow its updates, and can be gathered as ever."""
    for member, offset in members_of(flat):
        shard = local_shard(member)
        shard.data = local_shard(flat)[offset : offset + len(shard)]


@contextmanager
def gathered_on_use(model: nn.Module) -> Iterator[None]:
    """Let a sharded model run without gradients before `deepspeed.initialize` has given it the engine's hooks."""
    open_gathers: list[ExitStack] = []

    def gather(module: nn.Module, args: object) -> None:
        open_gathers.append(ExitStack())
        open_gathers[-1].enter_context(deepspeed.zero.GatheredParameters(list(module.parameters(recurse=False))))

    def release(module: nn.Module, args: object, output: object) -> None:
        open_gathers.pop().close()

    with ExitStack() as hooks:
        for module in model.modules():
            if any(map(is_sharded, module.parameters(recurse=False))):
                hooks.enter_context(module.register_forward_pre_hook(gather))
                hooks.enter_context(module.register_forward_hook(release, always_call=True))
        yield


# Patches to a live engine. Together they save tens of milliseconds of Python in every step.


def stop_keeping_gathered(engine: DeepSpeedEngine, parameters: Iterable[nn.Parameter]) -> None:
    """ZeRO-3 gathers all small parameters after each step, which is wasted on those that the fused layers gather."""
    parameters = set(parameters)
    persistent = engine.optimizer.persistent_parameters
    persistent[:] = [parameter for parameter in persistent if parameter not in parameters]
    for parameter in parameters:
        vars(parameter)["ds_persist"] = False


def cache_module_walks(engine: DeepSpeedEngine) -> None:
    """ZeRO-3 walks all modules twice in each forward pass and three times in each step. LoRA has thousands."""
    model = engine.module
    modules = list(model.modules())
    model.modules = lambda: iter(modules)

    all_parameters = torch.nn.ParameterList(model.parameters())
    _init_external_params(all_parameters)
    offload = engine.optimizer.parameter_offload
    offload.partition_all_parameters = lambda: offload.get_param_coordinator().release_and_reset_all(all_parameters)
