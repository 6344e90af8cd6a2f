"""Turning the files that `save_checkpoint` wrote into a checkpoint that can be verified and loaded in any layout."""

from pathlib import Path
from typing import Any

from zeroloop.checkpointing import checksums
from zeroloop.checkpointing.atomic import write_text
from zeroloop.checkpointing.manifest import FORMAT, Manifest, with_checksum, write_manifest
from zeroloop.checkpointing.output_folder import OutputFolder
from zeroloop.checkpointing.replication import mirror
from zeroloop.checkpointing.saved import SavedCheckpoint
from zeroloop.checkpointing.shard_index import ShardEntry, build_index
from zeroloop.checkpointing.shards import Shards

FileEntries = dict[str, dict[str, Any]]  # by file name: the rank that wrote it, its bytes and its checksum

README = """# A zeroloop checkpoint, after step {step}

It holds the trained weights and the optimizer's state in DeepSpeed's shards, so `from_pretrained` cannot open it.
With this folder's path for CHECKPOINT:

    zeroloop export CHECKPOINT exported          writes a folder that `from_pretrained` opens
    zeroloop export CHECKPOINT merged --merge    the same, with a LoRA adapter merged into its base model
    zeroloop generate CHECKPOINT                 chats with it
    python train.py recipe.yaml --resume_from_checkpoint CHECKPOINT    trains on from it

The .pt files are pickles, so open only a checkpoint that you trust. manifest.json has their checksums.
"""


def seal(draft: Path, shards: Shards, folder: OutputFolder, run_fields: dict[str, Any]) -> Manifest:
    """Flush and checksum each rank's files, copy them to the other nodes, and write the manifest last.

    `run_fields` go into the manifest as they are. Every rank calls this.
    """
    dist = folder.dist

    def describe_own_files() -> tuple[FileEntries, list[ShardEntry]]:
        with folder.explain_write_errors():
            paths, shard_entries = folder.retrying(shards.finish_saving, draft)
            checksum_of = checksums.sync_and_checksum(paths)
            file_entries = {
                path.name: {"rank": dist.rank, "bytes": path.stat().st_size, "checksum": checksum_of[path]}
                for path in paths
            }
        return file_entries, shard_entries

    all_files: FileEntries = {}
    all_shards: list[ShardEntry] = []
    for file_entries, shard_entries in dist.all_gather_object(dist.raise_on_all_ranks(describe_own_files)):
        all_files |= file_entries
        all_shards += shard_entries

    checkpoint = SavedCheckpoint(draft)
    checkpoint.manifest = with_checksum(
        {
            "format": FORMAT,
            **run_fields,
            "layout": shards.layout,
            "optimizer": shards.zero.optimizer_name,
            "client_state": next(iter(all_files)),  # rank 0's model file
            "files": all_files,
            **build_index(shards.shapes, all_shards),
        }
    )
    mirror(checkpoint, folder)
    folder.on_writers(folder.retrying, write_text, draft / "README.md", README.format(step=run_fields["step"]))
    folder.on_writers(folder.retrying, write_manifest, draft, checkpoint.manifest)
    return checkpoint.manifest
