"""The shard index: where each parameter lies in a checkpoint's files, so that it can be read by name in any layout."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from zeroloop.checkpointing.manifest import Manifest


class Piece(NamedTuple):
    """`length` elements of the flattened parameter `name`, from `start`, lie in a flat shard from `offset`."""

    name: str
    start: int
    offset: int
    length: int


class ShardEntry(TypedDict):
    """One flat tensor of master weights in a checkpoint, with its optimizer state."""

    file: str
    weights: list[str | int]  # the keys that lead to the master weights in that file
    state: list[str | int]  # and to the optimizer state
    pieces: list[Piece]


def build_index(shapes: dict[str, list[int]], shards: list[ShardEntry]) -> dict[str, Any]:
    """The index as the manifest holds it. ZeRO-3 has a piece per parameter and rank, so pieces give names by number."""
    covered: Counter[str] = Counter()
    for shard in shards:
        for piece in shard["pieces"]:
            covered[piece.name] += piece.length
    for name, shape in shapes.items():
        if covered[name] != math.prod(shape):
            raise RuntimeError(f"This DeepSpeed lays {name} out in a way that the checkpoint's index does not know.")

    number_of = {name: number for number, name in enumerate(shapes)}
    numbered_shards = []
    for shard in shards:
        pieces = [[number_of[name], start, offset, length] for name, start, offset, length in shard["pieces"]]
        numbered_shards.append({**shard, "pieces": pieces})
    return {"parameters": list(shapes.items()), "shards": numbered_shards}


class ShardIndex:
    """Files are memory-mapped, so only what is asked for is read. They are pickles: verify them first."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self.optimizer_name: str = manifest["optimizer"]
        self.shapes: dict[str, list[int]] = dict(manifest["parameters"])
        self.open_files: dict[str, Any] = {}
        self.locations: dict[str, list[tuple[ShardEntry, Piece]]] = defaultdict(list)
        for shard in manifest["shards"]:
            for number, start, offset, length in shard["pieces"]:
                name, _ = manifest["parameters"][number]
                self.locations[name].append((shard, Piece(name, start, offset, length)))

    def read(self, name: str, state: str | None = None) -> Tensor:
        """One whole parameter in fp32, or its optimizer state of the name `state`, such as exp_avg."""
        whole = torch.empty(self.shapes[name])
        self.read_into(whole.view(-1), [Piece(name, 0, 0, whole.numel())], state)
        return whole

    @torch.no_grad()
    def read_into(self, flat: Tensor, pieces: Sequence[Piece], state: str | None = None) -> None:
        """Fill pieces of a flat tensor with the master weights, or with the optimizer state of the name `state`."""
        for wanted in pieces:
            for shard, saved in self.locations[wanted.name]:
                start = max(wanted.start, saved.start)
                length = min(wanted.start + wanted.length, saved.start + saved.length) - start
                if length <= 0:
                    continue
                if state:
                    source = self.look_up(shard["file"], shard["state"])[state]
                else:
                    source = self.look_up(shard["file"], shard["weights"])
                overlap = source.narrow(0, saved.offset + start - saved.start, length)
                flat.narrow(0, wanted.offset + start - wanted.start, length).copy_(overlap)

    def sample_state(self, pieces: Sequence[Piece]) -> dict[str, Any]:
        """The optimizer state of a saved shard that overlaps `pieces`, for its keys and its scalars, such as `step`."""
        name = pieces[0].name if pieces else next(iter(self.locations))  # a shard of mere padding may take any
        shard, _ = self.locations[name][0]
        return self.look_up(shard["file"], shard["state"])

    def look_up(self, file: str, keys: Sequence[str | int]) -> Any:
        if file not in self.open_files:
            self.open_files[file] = torch.load(self.path / file, "cpu", mmap=True, weights_only=False)
        value = self.open_files[file]
        for key in keys:
            # Before the optimizer's first step, it has no state.
            value = value.get(key, {}) if isinstance(value, dict) else value[key]
        return value
