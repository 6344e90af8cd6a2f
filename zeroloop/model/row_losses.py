"""The `loss_of` mode of train.py: each row's loss under a saved model, written for `zeroloop evaluate` to read."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor
from tqdm import tqdm

from zeroloop.config import Settings, UserError
from zeroloop.dataset.collation import Batch, collate
from zeroloop.dataset.store import TokenizedDataset
from zeroloop.distributed.context import DistContext
from zeroloop.model.inference import default_device, load_model
from zeroloop.model.log_prob_model import LogProbModel, LogProbOutput

LossFunction = Callable[[LogProbOutput, Batch], Tensor]
ImageFields = dict[str, Any]  # those of an ImageRef, without its processor


class RowLoss(TypedDict):
    """One line of `loss_file`. The tokens and images are those of the row's first sequence."""

    input_ids: list[int]
    labels: list[int]
    loss: float  # summed over the row's targets
    trained: int  # the number of targets
    of: str  # the fingerprint of the whole dataset
    images: list[ImageFields]


@torch.no_grad()
def write_losses(settings: Settings, dataset: TokenizedDataset, summed_loss: LossFunction) -> None:
    """Write a `RowLoss` for each row to `settings.loss_file`, under the model that `settings.loss_of` names."""
    device = default_device()
    model = load_log_prob_model(settings, dataset, device)
    lines = []
    for index in tqdm(range(len(dataset)), "Loss", unit=" rows", delay=1, leave=False):
        row = dataset[index]
        batch = collate(row).to(device)
        sequence = row[0]
        row_loss = RowLoss(
            input_ids=sequence["input_ids"].tolist(),
            labels=sequence["labels"].tolist(),
            loss=summed_loss(model(batch), batch).item(),
            trained=len(batch.targets),
            of=dataset.fingerprint,
            images=[vars(image) | {"processor": None} for image in sequence.get("images", ())],
        )
        lines.append(json.dumps(row_loss) + "\n")
    try:
        Path(settings.loss_file).write_text("".join(lines))
    except OSError as error:
        raise UserError(f"Cannot write {settings.loss_file}: {error.strerror}. Choose another loss_file.") from None


def load_log_prob_model(settings: Settings, dataset: TokenizedDataset, device: torch.device) -> LogProbModel:
    """The saved model in training's own wrapper, for its chunked head and its router loss."""
    assert settings.loss_of is not None
    hf_model = load_model(settings.loss_of, settings, device)
    if dataset.largest_id >= hf_model.config.get_text_config().vocab_size:
        raise UserError(f"The rows hold token {dataset.largest_id}, which {settings.loss_of} lacks. Use its tokenizer.")
    dist = DistContext()  # a single rank, with no process group
    dist.device = device
    model = LogProbModel(hf_model, settings, dist)
    model.finish_setup(has_images=dataset.has_images)
    model.eval()
    return model
