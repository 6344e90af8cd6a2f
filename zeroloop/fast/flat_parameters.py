"""Many parameters as views of a few flat ones, which take their place in the optimizer.

DeepSpeed does some Python work for every parameter. With hundreds of parameters, that is half of a short step's time.
"""

import math
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from zeroloop.config.messages import UserError
from zeroloop.ds_internals.parameters import full_shape, is_sharded

ALIGNMENT = 64  # in elements; cuBLAS and Triton are fastest on aligned addresses

FlatGrads = dict[Tensor, Tensor]  # each flat parameter's gradient buffer
FlatViews = dict[nn.Parameter, list[tuple[nn.Parameter, int]]]  # the parameters in each flat one, with their offsets
GroupIndices = dict[Tensor, int]  # each trained parameter's index in `optimizer.param_groups`


class StackedWeight:
    """Parameters concatenated along their first axis in one tensor, such as the query, key and value weights.

    The parameters stay in the model under their own names, as views of `data`. If they are trained, `flatten_weights`
    makes `data` in turn a view of a flat parameter.

    Under ZeRO-3 the parameters stay sharded, and `data` is the place to which layer_gather.py gathers them.
    """

    def __init__(self, parameters: Sequence[Tensor], grad_is_overwritten: bool = False) -> None:
        """`grad_is_overwritten` says that the backward pass writes the whole gradient, so it need not start at zero."""
        self.parameters = cast(list[nn.Parameter], list(parameters))  # torch annotates modules' weights as Tensor
        self.grad_is_overwritten = grad_is_overwritten
        self.flat: nn.Parameter | None = None
        self.offset = 0  # within `flat`, in elements
        shapes = [full_shape(parameter) for parameter in parameters]
        self.shape = shapes[0]
        if len(shapes) > 1:
            self.shape = torch.Size([sum(shape[0] for shape in shapes), *shapes[0][1:]])
        if is_sharded(parameters[0]):
            self.data = parameters[0].data.new_empty(0)
        elif len(parameters) == 1:
            self.set_data(parameters[0].data)
        else:
            self.set_data(torch.cat([parameter.data for parameter in parameters]))

    def set_data(self, data: Tensor) -> None:
        self.data = data
        for parameter, view in self.split(data).items():
            parameter.data = view

    def split(self, stacked: Tensor) -> dict[nn.Parameter, Tensor]:
        """Each parameter's part of a tensor that has this weight's shape."""
        if len(self.parameters) == 1:  # which may be a scalar
            return {self.parameters[0]: stacked}
        views = stacked.split([full_shape(parameter)[0] for parameter in self.parameters])
        return dict(zip(self.parameters, views, strict=True))

    def view_in(self, flat: Tensor) -> Tensor:
        """This weight's part of the flat parameter, or of its gradient."""
        return flat[self.offset : self.offset + self.data.numel()].view(self.data.shape)

    def refresh_views(self) -> None:
        """Point at the flat parameter's current memory. `deepspeed.initialize` moves it into a buffer of its own."""
        if self.flat is not None:
            self.set_data(self.view_in(self.flat.data))

    def grad_buffer(self, flat_grads: FlatGrads) -> Tensor | None:
        """Where to accumulate this weight's gradient, or None if it is frozen."""
        return None if self.flat is None else self.view_in(flat_grads[self.flat])


def optimizer_group_indices(optimizer: torch.optim.Optimizer) -> GroupIndices:
    return {
        parameter: index
        for index, group in enumerate(optimizer.param_groups)
        for parameter in group["params"]
        if parameter.requires_grad
    }


def move_into_flat_parameter(weights: Sequence[StackedWeight]) -> nn.Parameter:
    size = 0
    for weight in weights:
        weight.offset = size
        size += math.ceil(weight.data.numel() / ALIGNMENT) * ALIGNMENT
    flat = nn.Parameter(weights[0].data.new_zeros(size))
    for weight in weights:
        weight.view_in(flat.data).copy_(weight.data)
        weight.flat = flat
        weight.refresh_views()
    return flat


def refuse_stray_gradient(grad: Tensor) -> None:
    """The fused layers send gradients only to the flat parameters, so one that reaches a view came from elsewhere."""
    raise UserError(
        "The loss reaches a layer's weight other than through engine(batch). The optimizer holds flat copies of those "
        "weights and would miss that gradient. Set fast_paths to false."
    )


def flatten_weights(
    weights: Sequence[StackedWeight],
    optimizer: torch.optim.Optimizer,
    make_flat_parameter: Callable[[Sequence[StackedWeight]], nn.Parameter] = move_into_flat_parameter,
    on_gradient: Callable[[Tensor], None] = refuse_stray_gradient,
) -> list[nn.Parameter]:
    """In each of the optimizer's groups, replace these weights by one flat parameter. Returns the flat parameters.

    `on_gradient` is called if autograd gives one of the replaced parameters a gradient.
    """
    group_indices = optimizer_group_indices(optimizer)
    flat_parameters = []
    for index, group in enumerate(optimizer.param_groups):
        members = [weight for weight in weights if group_indices.get(weight.parameters[0]) == index]
        if not members:
            continue
        flat = make_flat_parameter(members)
        replaced = {parameter for weight in members for parameter in weight.parameters}
        for parameter in replaced:
            parameter.register_hook(on_gradient)
        others = [parameter for parameter in group["params"] if parameter not in replaced]
        group["params"] = [flat, *others]
        flat_parameters.append(flat)
    return flat_parameters


def flat_views(flat_parameters: Sequence[nn.Parameter], weights: Sequence[StackedWeight]) -> FlatViews:
    """Where the model's own parameters lie, which lets a checkpoint store them by name."""
    views: FlatViews = {flat: [] for flat in flat_parameters}
    for weight in weights:
        if weight.flat is None:
            continue
        offset = weight.offset
        for parameter in weight.parameters:
            views[weight.flat].append((parameter, offset))
            offset += parameter.numel()
    return views
