"""Which optimizers are right under ZeRO, which hands each rank a flat shard of a group instead of its matrices.

One that treats each element alike cannot tell. Others would silently become another algorithm: many Muons fall back
to Adam on a flat tensor, Adafactor stops factoring, and LAMB takes the norm of a shard for that of a layer.
"""

import copy
from collections import defaultdict

import torch
from torch import Tensor, nn

from zeroloop.config import Settings, UserError, notice
from zeroloop.ds_internals.muon import MuonWithAuxAdam, ShardedMuon, is_tagged_for_zero, shard_muon
from zeroloop.ds_internals.parameters import full_shape
from zeroloop.model.probe import distance

# These are known to be elementwise, and are not tried. Some cannot be: they keep their state outside Python.
ELEMENTWISE = {
    "torch": {"Adam", "AdamW", "SGD", "Adagrad"},
    "deepspeed": {"FusedAdam", "DeepSpeedCPUAdam", "FusedLion", "DeepSpeedCPULion", "DeepSpeedCPUAdagrad"},
}
TRIAL_SHAPE = (128, 160)  # some optimizers treat only matrices of at least 128 x 128 as such
TRIAL_STEPS = 5
TRIAL_LEARNING_RATE = 0.01
TRIAL_TOLERANCE = 0.01  # relative to the size of the whole update

USE_MUON = 'For Muon, put "optimizer": {"type": "Muon"} in the DeepSpeed config.'
NOT_FOR_MUON = ("embed", "lm_head")  # in a parameter's name, as in DeepSpeed


def build_muon(model: nn.Module, settings: Settings) -> torch.optim.Optimizer:
    """The DeepSpeed config's Muon: for the matrices, with AdamW for the embeddings, the head, biases and norms."""
    section = settings.sections["muon"]
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    matrices = []
    others = []
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        is_excluded = parameter in embeddings or any(word in name.lower() for word in NOT_FOR_MUON)
        if len(full_shape(parameter)) > 1 and not is_excluded:
            matrices.append(parameter)
        else:
            others.append(parameter)

    def lr_scale(key: str) -> float:
        return section[key] / settings.learning_rate if key in section and settings.learning_rate else 1.0

    muon_group = {"params": matrices, "use_muon": True, "lr_scale": lr_scale("muon_lr")}
    muon_group |= {key: section[key] for key in ("momentum", "ns_method") if key in section}
    adam_group = {"params": others, "use_muon": False, "lr_scale": lr_scale("adam_lr")}
    adam_group |= {"betas": (settings.adam_beta1, settings.adam_beta2), "eps": settings.adam_epsilon}
    decay = {"weight_decay": settings.weight_decay}
    return MuonWithAuxAdam([group | decay for group in (muon_group, adam_group) if group["params"]])


def for_flat_shards(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """The optimizer to give to DeepSpeed: this one, or for DeepSpeed's Muon one that gathers its matrices."""
    if type(optimizer) is MuonWithAuxAdam:
        return shard_muon(optimizer)
    if not isinstance(optimizer, ShardedMuon):
        check_elementwise(optimizer)
    return optimizer


def check_elementwise(optimizer: torch.optim.Optimizer) -> None:
    """Refuse an optimizer that updates a matrix differently once it is flattened and cut between two ranks."""
    name = type(optimizer).__name__
    if name in ELEMENTWISE.get(type(optimizer).__module__.partition(".")[0], ()):
        return
    if isinstance(optimizer, MuonWithAuxAdam):
        if is_tagged_for_zero(optimizer):
            return
        raise UserError(f"{name} would train as SGD on ZeRO's flat shards. {USE_MUON} Use the current root files.")

    refusal = (
        f"{name} needs whole matrices, but ZeRO gives an optimizer flat shards, on which it {{}}. "
        f"Choose one that treats each element alike, such as AdamW, Lion or SGD. {USE_MUON}"
    )
    # The user's optimizer may raise anything.
    try:
        on_matrices = trial_update(optimizer, num_shards=None)
        noise = distance(trial_update(optimizer, num_shards=None), on_matrices)  # it may round at random
    except Exception as error:
        notice(f"{name} could not be tried ({error!r}). It trains correctly only if it treats each element alike.")
        return
    try:
        on_shards = trial_update(optimizer, num_shards=2)
    except Exception as error:
        raise UserError(refusal.replace("{}", f"fails ({error!r})")) from None
    if distance(on_shards, on_matrices) > TRIAL_TOLERANCE + 2 * noise:
        raise UserError(refusal.replace("{}", "would silently make another update"))


def trial_update(optimizer: torch.optim.Optimizer, num_shards: int | None) -> Tensor:
    """How a few steps change a made-up matrix in each group: whole, or as flat shards that are stepped apart."""
    generator = torch.Generator().manual_seed(0)
    device = optimizer.param_groups[0]["params"][0].device
    # The rows differ in size, so that a norm or a mean over one shard differs from that over the matrix.
    row_scales = torch.logspace(-1, 0, TRIAL_SHAPE[0])[:, None]
    start = 0.1 * row_scales.flip(0) * torch.randn(TRIAL_SHAPE, generator=generator)
    common_gradient = torch.randn(TRIAL_SHAPE, generator=generator)
    gradients = [
        row_scales * (common_gradient + torch.randn(TRIAL_SHAPE, generator=generator)) for _ in range(TRIAL_STEPS)
    ]

    def part(matrix: Tensor, shard: int) -> Tensor:
        values = matrix.flatten().chunk(num_shards)[shard] if num_shards else matrix
        return values.to(device, copy=True)

    changes = []
    for shard in range(num_shards or 1):
        weights = [nn.Parameter(part(start, shard)) for _ in optimizer.param_groups]
        twin = with_other_weights(optimizer, weights)
        for gradient in gradients:
            for weight in weights:
                weight.grad = part(gradient, shard)
            twin.step()
        changes.append(torch.stack([(weight.detach() - part(start, shard)).flatten() for weight in weights]))
    return torch.cat(changes, dim=1)  # [groups, elements]


def with_other_weights(optimizer: torch.optim.Optimizer, weights: list[nn.Parameter]) -> torch.optim.Optimizer:
    """A copy whose groups hold one of `weights` each. ZeRO swaps its shards into the groups in the same way."""
    twin = object.__new__(type(optimizer))  # `copy.copy` would drop all attributes but torch's own three
    for name, value in vars(optimizer).items():
        if name != "step":  # a scheduler's wrapper, which would step the original
            vars(twin)[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
    twin.state = defaultdict(dict)
    twin.param_groups = []
    for group, weight in zip(optimizer.param_groups, weights, strict=True):
        options = copy.deepcopy({key: value for key, value in group.items() if key != "params"})
        twin.param_groups.append(options | {"params": [weight], "lr": TRIAL_LEARNING_RATE})
        # Some Muons note at construction, in a parameter's state, whether it is a matrix.
        first_state = optimizer.state.get(group["params"][0], {}) if group["params"] and weight.dim() > 1 else {}
        twin.state[weight] = {key: value for key, value in first_state.items() if not isinstance(value, Tensor)}
    return twin
