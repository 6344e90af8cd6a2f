"""Reading parameters and optimizer state out of a checkpoint's files, by their original names."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Piece(NamedTuple):
    """`length` elements of the flattened parameter `name`, from `start`, lie in a shard from `offset`."""

    name: str
    start: int
    offset: int
    length: int


def build_index(shapes: dict[str, list[int]], shards: list[dict[str, Any]]) -> dict[str, Any]:
    """The manifest's part. A piece names its parameter by number, as there is one for every rank under ZeRO-3."""
    placed: Counter[str] = Counter()
    for piece in (piece for shard in shards for piece in shard["pieces"]):
        placed[piece.name] += piece.length
    if lost := [name for name, shape in shapes.items() if placed[name] != math.prod(shape)]:
        raise RuntimeError(f"This DeepSpeed lays {lost[0]} out in a way that the checkpoint's index does not know.")
    numbers = {name: number for number, name in enumerate(shapes)}
    return {
        "parameters": list(shapes.items()),
        "shards": [shard | {"pieces": [[numbers[name], *rest] for name, *rest in shard["pieces"]]} for shard in shards],
    }


class Index:
    """Files are mapped, not read, so memory holds only what is asked for. They are pickles: verify them first."""

    def __init__(self, path: Path, manifest: dict[str, Any]) -> None:
        self.path, self.optimizer = path, manifest["optimizer"]
        self.shapes: dict[str, list[int]] = dict(manifest["parameters"])
        self.places: dict[str, list[tuple[dict[str, Any], Piece]]] = defaultdict(list)
        self.files: dict[str, Any] = {}
        for shard in manifest["shards"]:
            for number, *rest in shard["pieces"]:
                name = manifest["parameters"][number][0]
                self.places[name].append((shard, Piece(name, *rest)))

    def look_up(self, shard: dict[str, Any], part: str) -> Any:
        if shard["file"] not in self.files:
            self.files[shard["file"]] = torch.load(self.path / shard["file"], "cpu", mmap=True, weights_only=False)
        value = self.files[shard["file"]]
        for key in shard[part]:
            value = value.get(key, {}) if isinstance(value, dict) else value[key]  # no state before a first update
        return value

    def state_near(self, pieces: Sequence[Piece]) -> dict[str, Any]:
        """A saved shard's optimizer state, for its names and its scalars. A shard of mere padding takes any."""
        return self.look_up(self.places[pieces[0].name if pieces else next(iter(self.places))][0][0], "state")

    @torch.no_grad()
    def read_into(self, flat: Tensor, pieces: Sequence[Piece], state: str | None = None) -> None:
        """Fill pieces of a flat tensor with the master weights, or with the optimizer state of that name."""
        for wanted in pieces:
            for shard, saved in self.places[wanted.name]:
                low = max(wanted.start, saved.start)
                length = min(wanted.start + wanted.length, saved.start + saved.length) - low
                if length > 0:
                    source = self.look_up(shard, "state")[state] if state else self.look_up(shard, "weights")
                    part = source.narrow(0, saved.offset + low - saved.start, length)
                    flat.narrow(0, wanted.offset + low - wanted.start, length).copy_(part)

    def read(self, name: str, state: str | None = None) -> Tensor:
        """One whole parameter, or its optimizer state of that name, in fp32."""
        whole = torch.empty(self.shapes[name])
        self.read_into(whole.view(-1), [Piece(name, 0, 0, whole.numel())], state)
        return whole
