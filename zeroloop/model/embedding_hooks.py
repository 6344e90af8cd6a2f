"""Hooks on the input embeddings that see one sequence at a time."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from zeroloop.dataset.collation import Batch
from zeroloop.model.log_prob_model import LogProbModel

ForwardHook = Callable[[nn.Module, tuple[Tensor], Tensor], Tensor]  # from the module, its inputs and its output


def hook_each_sequence(model: LogProbModel, hook: ForwardHook) -> None:
    """Like `register_forward_hook` on the input embeddings, but the hook gets each sequence alone: [1, length, hidden].

    An ordinary hook gets the whole micro-batch, packed or padded. If it depends on the length, as NEFTune's does, the
    micro-batch size would then change the run.
    """
    lengths: list[int] = []  # of the micro-batch whose forward pass is running

    def note_lengths(module: nn.Module, args: tuple[Batch]) -> None:
        lengths[:] = args[0].lengths

    def call_on_each_sequence(module: nn.Module, args: tuple[Tensor], embeddings: Tensor) -> Tensor:
        if not lengths:  # the call is not part of a micro-batch
            return embeddings
        input_ids = args[0]  # [1, T] if packed, and [S, longest] if padded
        sizes = []  # of each sequence, and then of the padding that follows it
        for length in lengths:
            sizes += [length, 0 if model.packs_sequences else input_ids.shape[1] - length]
        sizes.append(input_ids.numel() - sum(sizes))  # a sequence that was appended only to run the vision tower

        id_parts = input_ids.reshape(1, -1).split(sizes, dim=1)
        parts = list(embeddings.flatten(0, 1)[None].split(sizes, dim=1))
        for index in range(0, 2 * len(lengths), 2):
            parts[index] = hook(module, (id_parts[index],), parts[index])
        return torch.cat(parts, dim=1).view_as(embeddings)

    model.register_forward_pre_hook(note_lengths)
    model.register_forward_hook(lambda *_: lengths.clear(), always_call=True)
    model.base.get_input_embeddings().register_forward_hook(call_on_each_sequence)
