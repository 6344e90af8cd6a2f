"""Checking a checkpoint before any of it is unpickled, and repairing one node's copy from another's."""

from collections.abc import Callable
from typing import NamedTuple

from zeroloop.checkpointing.manifest import MANIFEST, Manifest, write_manifest
from zeroloop.checkpointing.output_folder import OutputFolder
from zeroloop.checkpointing.replication import copy_file, mirrored_files
from zeroloop.checkpointing.saved import MISSING, SavedCheckpoint
from zeroloop.checkpointing.shards import Shards
from zeroloop.config import UserError, notice
from zeroloop.distributed.context import DistContext


class FileFault(NamedTuple):
    rank: int  # that found it
    name: str
    fault: str


def verify(
    checkpoint: SavedCheckpoint, shards: Shards, folder: OutputFolder, differences: Callable[[Manifest], list[str]]
) -> str | None:
    """Returns why the checkpoint cannot be loaded, or None once every node has intact copies of the files it needs.

    `differences(manifest)` lists what sets the run that saved it apart from this one. Every rank calls this.
    """
    dist = folder.dist
    own_manifest = dist.raise_on_all_ranks(lambda: checkpoint.manifest)
    checkpoint.manifest = dist.first_not_none(own_manifest or None) or {}
    if not checkpoint.manifest:
        return f"its {MANIFEST} is missing or damaged"
    if changes := differences(checkpoint.manifest):
        return f"it belongs to another run, which differs in {'; '.join(changes)}"

    faults, intact_on = check_files(checkpoint, shards, dist)
    repairable = intact_on.keys() & mirrored_files(checkpoint.manifest)
    lost = [fault for fault in faults if fault.name not in repairable]
    if lost:
        refuse_if_on_other_nodes(checkpoint, lost, dist)
        return describe_lost_files(checkpoint, lost, dist)

    for name in sorted({fault.name for fault in faults}):
        receivers = {fault.rank for fault in faults if fault.name == name}
        node = dist.node_name(min(receivers))
        notice(f"{checkpoint.path / name} is missing or damaged on {node}; another node sends it.")
        copy_file(checkpoint, name, intact_on[name], receivers, folder)
    if dist.local_rank == 0 and own_manifest != checkpoint.manifest:
        with folder.explain_write_errors():
            write_manifest(checkpoint.path, checkpoint.manifest)
    check_same_parameters(checkpoint, shards)
    return None


def check_files(
    checkpoint: SavedCheckpoint, shards: Shards, dist: DistContext
) -> tuple[list[FileFault], dict[str, int]]:
    """A node's ranks share out the files that it needs. Returns the faults, and a rank that has each intact file."""
    files = checkpoint.manifest["files"]
    local_ranks = dist.ranks_on(dist.node)
    if shards.has_layout_of(checkpoint.manifest):
        mirrored = mirrored_files(checkpoint.manifest)
        needed = [name for name, entry in files.items() if name in mirrored or entry["rank"] in local_ranks]
    else:  # in another layout, a rank may need pieces of any file
        needed = list(files)
    own_share = needed[dist.local_rank :: len(local_ranks)]
    reports = dist.all_gather_object({name: checkpoint.file_fault(name) for name in own_share})

    faults = []
    intact_on = {}
    for rank, report in enumerate(reports):
        for name, fault in report.items():
            if fault:
                faults.append(FileFault(rank, name, fault))
            else:
                intact_on[name] = rank
    return faults, intact_on


def refuse_if_on_other_nodes(checkpoint: SavedCheckpoint, lost: list[FileFault], dist: DistContext) -> None:
    """Files that merely lie on another node are no reason to fall back to an older checkpoint and lose steps."""
    present = [name for name in checkpoint.manifest["files"] if (checkpoint.path / name).is_file()]
    holder = {name: rank for rank, names in enumerate(dist.all_gather_object(present)) for name in names}
    if all(fault == MISSING and name in holder for _, name, fault in lost):
        copies = [f"{name} from {dist.node_name(holder[name])} to {dist.node_name(rank)}" for rank, name, _ in lost]
        raise UserError(
            f"{checkpoint.path} is too large to be mirrored, and these ranks need files that other nodes hold. "
            f"Copy into that folder: {'; '.join(copies)}."
        )


def describe_lost_files(checkpoint: SavedCheckpoint, lost: list[FileFault], dist: DistContext) -> str:
    descriptions = []
    for rank, name, fault in lost:
        description = f"{name}, from rank {checkpoint.manifest['files'][name]['rank']}, {fault}"
        if len(dist.nodes) > 1:
            description += f" on {dist.node_name(rank)}"
        descriptions.append(description)
    return "; ".join(descriptions)


def check_same_parameters(checkpoint: SavedCheckpoint, shards: Shards) -> None:
    saved = dict(checkpoint.manifest["parameters"])
    current = shards.shapes
    differing = sorted(name for name in saved | current if saved.get(name) != current.get(name))
    if differing:
        example = differing[0]
        raise UserError(
            f"{checkpoint.path} trains other parameters than this model: {len(differing)} differ, such as {example} "
            f"(shape {saved.get(example)} there, {current.get(example)} here). Undo the change to the model, "
            "or begin again with --start_over."
        )
