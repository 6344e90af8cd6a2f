"""Copying checkpoint files between nodes that share no disk, so that a run survives the loss of a node."""

from contextlib import suppress
from pathlib import Path
from typing import IO

import torch

from zeroloop.checkpointing.atomic import atomic_file, unused_path
from zeroloop.checkpointing.checksums import BLOCK_BYTES
from zeroloop.checkpointing.manifest import Manifest
from zeroloop.checkpointing.output_folder import OutputFolder
from zeroloop.checkpointing.saved import SavedCheckpoint
from zeroloop.config import UserError

MIRROR_BYTES = 2 * 2**30  # a smaller checkpoint is kept whole on every node


def mirrored_files(manifest: Manifest) -> list[str]:
    """The files that every node keeps: all of a small checkpoint, and only the client state of a large one."""
    total_bytes = sum(entry["bytes"] for entry in manifest["files"].values())
    if total_bytes < MIRROR_BYTES:
        return list(manifest["files"])
    return [manifest["client_state"]]


def mirror(checkpoint: SavedCheckpoint, folder: OutputFolder) -> None:
    """Send each mirrored file from the rank that wrote it to every other disk."""
    for name in mirrored_files(checkpoint.manifest):
        sender = checkpoint.manifest["files"][name]["rank"]
        other_disks = set(folder.writer_ranks) - {folder.writer_ranks[sender]}
        copy_file(checkpoint, name, sender, other_disks, folder)


def copy_file(checkpoint: SavedCheckpoint, name: str, sender: int, receivers: set[int], folder: OutputFolder) -> None:
    """Every rank calls this. The file goes a block at a time, through the host group."""
    if not receivers:
        return
    dist = folder.dist
    path = checkpoint.path / name
    size = checkpoint.manifest["files"][name]["bytes"]
    block_sizes = [min(BLOCK_BYTES, size - start) for start in range(0, size, BLOCK_BYTES)]

    def send() -> None:
        with path.open("rb") as file:
            for block_size in block_sizes:
                block = torch.frombuffer(bytearray(file.read(block_size)), dtype=torch.uint8)
                for receiver in sorted(receivers):
                    torch.distributed.send(block, receiver, group=dist.host_group)

    def receive() -> None:
        with suppress(FileNotFoundError):
            path.rename(unused_path(Path(f"{path}.damaged")))
        with atomic_file(path) as file:
            for index, block_size in enumerate(block_sizes):
                block = torch.empty(block_size, dtype=torch.uint8)
                torch.distributed.recv(block, sender, group=dist.host_group)
                folder.retrying(write_at, file, index * BLOCK_BYTES, block.numpy().data)
        if fault := checkpoint.file_fault(name):
            raise UserError(f"The copy of {path} from another node {fault}. Check this node's disk and memory.")

    def transfer() -> None:
        with folder.explain_write_errors():
            if dist.rank == sender:
                send()
            elif dist.rank in receivers:
                receive()

    dist.raise_on_all_ranks(transfer)


def write_at(file: IO[bytes], offset: int, content: memoryview) -> None:
    file.seek(offset)
    file.write(content)
    file.flush()
