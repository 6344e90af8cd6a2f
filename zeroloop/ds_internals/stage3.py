"""What the fused layers and blocks need from ZeRO-3: each rank's shards, and flat parameters that are made of them.

ZeRO-3 pads every parameter to a multiple of the world size, and gives each rank one equal slice of it: its shard.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import deepspeed
import torch
from deepspeed import DeepSpeedEngine
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus, _init_external_params
from deepspeed.utils import set_z3_leaf_modules
from torch import Tensor, nn

from zeroloop.ds_internals.parameters import is_sharded

Members = Sequence[tuple[nn.Parameter, int]]  # the parameters in a flat one, with their shards' offsets in its shard

# Where the engine's hooks are defined, and the decorator that hides that for one of them.
GATHER_HOOK_MODULES = ("deepspeed.runtime.zero.parameter_offload", "deepspeed.utils.nvtx")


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


# Gathering without the engine's hooks


def set_gathered(parameter: nn.Parameter, whole: Tensor) -> None:
    """Without the status, ZeRO-3 would gather the parameter itself as soon as a forward pass reads it."""
    parameter.data = whole
    vars(parameter)["ds_status"] = ZeroParamStatus.AVAILABLE


def set_released(parameter: nn.Parameter) -> None:
    parameter.data = parameter.data.new_empty(0)
    vars(parameter)["ds_status"] = ZeroParamStatus.NOT_AVAILABLE


def equals_gathered(tensor: Tensor, parameter: nn.Parameter) -> bool:
    """Whether it has the bytes that DeepSpeed's own gather gives the parameter. This is a collective."""
    with deepspeed.zero.GatheredParameters([parameter]):
        return torch.equal(tensor.flatten().view(torch.uint8), parameter.data.flatten().view(torch.uint8))


class GatheringParameters(dict[str, nn.Parameter | None]):
    """Stands in for a module's `_parameters`, and calls `gather` on one that is read while it is released."""

    def __init__(self, parameters: dict[str, nn.Parameter | None], gather: Callable[[nn.Parameter], None]) -> None:
        super().__init__(parameters)
        self.gather = gather

    def __getitem__(self, name: str) -> nn.Parameter | None:
        parameter = super().__getitem__(name)
        if parameter is not None and vars(parameter).get("ds_status") == ZeroParamStatus.NOT_AVAILABLE:
            self.gather(parameter)
        return parameter


@contextmanager
def gathered_on_use(
    model: nn.Module, before_gather: Callable[[], None], apart_from: Iterable[nn.Module] = ()
) -> Iterator[None]:
    """Let a sharded model run outside the engine's forward pass, even before `deepspeed.initialize`.

    A parameter is gathered when it is read, by whichever module, and released when that module returns. If a backward
    pass can come through the module, it stays until this block ends, so `apart_from` must then hold the layers.
    """
    open_gathers: list[ExitStack] = []  # one for each module that is running
    skipped = {module for parent in apart_from for module in parent.modules()}

    def gather(parameter: nn.Parameter) -> None:
        if open_gathers:
            before_gather()
            open_gathers[-1].enter_context(deepspeed.zero.GatheredParameters([parameter]))

    def enter_module(module: nn.Module, args: tuple[object, ...]) -> None:
        open_gathers.append(ExitStack())

    def leave_module(module: nn.Module, args: tuple[object, ...], output: object) -> None:
        gathers = open_gathers.pop()
        if any(isinstance(argument, Tensor) and argument.requires_grad for argument in args):
            at_end.enter_context(gathers)
        else:
            gathers.close()

    with ExitStack() as at_end:
        for module in model.modules():
            if module in skipped:
                continue
            at_end.enter_context(module.register_forward_pre_hook(enter_module))
            at_end.enter_context(module.register_forward_hook(leave_module, always_call=True))
            at_end.callback(setattr, module, "_parameters", module._parameters)
            module._parameters = GatheringParameters(module._parameters, gather)
        yield


def remove_gather_hooks(layers: nn.Module) -> None:
    """Take off the hooks by which the engine gathers and releases each module's parameters, in both passes."""
    for module in layers.modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in list(hooks.items()):
                if getattr(hook, "__module__", None) in GATHER_HOOK_MODULES:
                    del hooks[key]


# Patches to a live engine. Together they save tens of milliseconds of Python in every step.


def stop_keeping_gathered(engine: DeepSpeedEngine, parameters: Iterable[nn.Parameter]) -> None:
    """ZeRO-3 gathers all small parameters after each step, which is wasted on those that come with their layer."""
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
