"""A checkpoint on the disk, or on the disks of several nodes: sealing, verifying, mirroring and deleting it."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from zeroloop.checkpointing import atomic, checksums
from zeroloop.checkpointing.shard_index import Index, build_index
from zeroloop.config import UserError, notice
from zeroloop.run import folder, identity

if TYPE_CHECKING:
    from zeroloop.ds_internals.shards import Shards
    from zeroloop.run.training_run import Run

MIRROR_BYTES = 2 * 2**30  # a smaller checkpoint is kept whole on every node
MISSING = "is missing"


class Checkpoint:
    """A checkpoint-N folder. Every rank calls the methods that take the run or its shards."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def all_in(cls, place: Path) -> list["Checkpoint"]:
        """Those on this node, oldest first."""
        return [cls(place / f"checkpoint-{step}") for step in folder.checkpoint_steps(place)]

    @classmethod
    def on_any_node(cls, run: "Run") -> list["Checkpoint"]:
        steps = {step for held in run.gather(folder.checkpoint_steps(run.folder)) for step in held}
        return [cls(run.folder / f"checkpoint-{step}") for step in sorted(steps)]

    @cached_property
    def manifest(self) -> dict[str, Any]:
        """Empty if it is missing or damaged."""
        return folder.read_manifest(self.path) or {}

    @property
    def index(self) -> Index:
        return Index(self.path, self.manifest)

    def differences(self, run: "Run") -> list[str]:
        """What sets the run that saved it apart from this one."""
        return list(identity.differences(self.manifest["identity"], run.record["identity"], run.settings).values())

    def seal(self, shards: "Shards", step: int) -> None:
        """Sync and checksum what the engine wrote, mirror it, and write the manifest last."""
        run, settings = shards.run, shards.run.settings

        def measure() -> tuple[dict[str, Any], list[dict[str, Any]]]:
            paths, entries = shards.describe(self.path)
            sums = checksums.sync_and_checksum(paths)
            return {p.name: {"rank": run.rank, "bytes": p.stat().st_size, "checksum": sums[p]} for p in paths}, entries

        parts = run.gather(run.together(run.writing()(measure)))
        manifest = {
            "format": folder.FORMAT,
            "step": step,
            "saved_by": "step" if run.on_schedule(step, settings.save_strategy, settings.save_steps) else "clock",
            "identity": run.record["identity"],
            "chat_template": run.record["chat_template"],
            "progress": run.first(run.progress()),
            "layout": shards.layout,
            "optimizer": shards.optimizer,
            "client_state": next(iter(parts[0][0])),
            "files": {name: entry for written, _ in parts for name, entry in written.items()},
            **build_index(shards.shapes, [entry for _, entries in parts for entry in entries]),
        }
        self.manifest = json.loads(json.dumps(manifest | {"checksum": checksums.digest(manifest)}))
        for name in self.mirrored():
            writer = manifest["files"][name]["rank"]
            self.send(run, name, writer, set(run.keepers) - {run.keepers[writer]})
        run.in_folder(self.write_manifest)

    def write_manifest(self) -> None:
        atomic.write_text(self.path / folder.MANIFEST, json.dumps(self.manifest, separators=(",", ":")) + "\n")

    def mirrored(self) -> list[str]:
        """The files that every node keeps."""
        listed = self.manifest["files"]
        small = sum(entry["bytes"] for entry in listed.values()) < MIRROR_BYTES
        return list(listed) if small else [self.manifest["client_state"]]

    def send(self, run: "Run", name: str, sender: int, receivers: set[int]) -> None:
        """Copy a file to other nodes, a block at a time."""
        path, size = self.path / name, self.manifest["files"][name]["bytes"]
        lengths = [min(checksums.BLOCK_BYTES, size - start) for start in range(0, size, checksums.BLOCK_BYTES)]

        def transfer() -> None:
            if run.rank == sender:
                with path.open("rb") as file:
                    for length in lengths:
                        block = torch.frombuffer(bytearray(file.read(length)), dtype=torch.uint8)
                        for receiver in sorted(receivers):
                            dist.send(block, receiver, group=run.peers.group)
            elif run.rank in receivers:
                with suppress(FileNotFoundError):
                    path.rename(atomic.unused_path(Path(f"{path}.damaged")))
                with atomic.atomic_file(path) as file:
                    for length in lengths:
                        block = torch.empty(length, dtype=torch.uint8)
                        dist.recv(block, sender, group=run.peers.group)
                        file.write(block.numpy().data)
                if fault := self.fault(name):
                    raise UserError(f"The copy of {path} from another node {fault}. Check this node's disk and memory.")

        if receivers:
            run.together(run.writing()(transfer))

    def fault(self, name: str) -> str | None:
        """What is wrong with one file on this node, if anything."""
        path, entry = self.path / name, self.manifest["files"][name]
        try:
            if (size := path.stat().st_size) != entry["bytes"]:
                return f"has {size} bytes in the place of {entry['bytes']}"
            return None if checksums.checksum(path) == entry["checksum"] else "fails its checksum"
        except OSError as error:
            return MISSING if isinstance(error, FileNotFoundError) else f"cannot be read ({error.strerror})"

    def verify(self, shards: "Shards") -> str | None:
        """Why this run cannot load the checkpoint, or None once every node has sound copies of the files it needs."""
        run, peers = shards.run, shards.run.peers
        manifests = run.gather(run.together(lambda: self.manifest))
        self.manifest = next(filter(None, manifests), {})
        if not self.manifest:
            return f"its {folder.MANIFEST} is missing or damaged"
        is_origin = self.manifest["checksum"] == (run.record["origin"] or {}).get("checksum")
        if not is_origin and (changes := self.differences(run)):
            return f"it belongs to another run, which differs in {'; '.join(changes)}"

        listed, neighbours, mirrored = self.manifest["files"], peers.on_node(peers.node), self.mirrored()
        needed = [name for name in listed if name in mirrored or listed[name]["rank"] in neighbours]
        needed = needed if self.fits(shards) else list(listed)
        reports = run.gather({name: self.fault(name) for name in needed[peers.local_rank :: len(neighbours)]})
        faults = [(rank, name, fault) for rank, report in enumerate(reports) for name, fault in report.items() if fault]
        sound = {name: rank for rank, report in enumerate(reports) for name, fault in report.items() if not fault}
        lost = [(rank, name, fault) for rank, name, fault in faults if name not in sound or name not in mirrored]
        if lost:
            return self.explain_loss(run, lost)

        for name in sorted({name for _, name, _ in faults}):
            receivers = {rank for rank, faulty, _ in faults if faulty == name}
            notice(f"{self.path / name} is missing or damaged on {peers.name(min(receivers))}; another node sends it.")
            self.send(run, name, sound[name], receivers)
        if peers.local_rank == 0 and manifests[run.rank] != self.manifest:
            with run.writing():
                self.write_manifest()
        self.check_parameters(shards)
        return None

    def explain_loss(self, run: "Run", lost: list[tuple[int, str, str]]) -> str:
        """Files that merely lie on another node are no reason to fall back and lose steps."""
        peers, listed = run.peers, self.manifest["files"]
        present = run.gather([name for name in listed if (self.path / name).is_file()])
        holder = {name: rank for rank, names in enumerate(present) for name in names}
        if all(fault == MISSING and name in holder for _, name, fault in lost):
            copies = [f"{name} from {peers.name(holder[name])} to {peers.name(rank)}" for rank, name, _ in lost]
            raise UserError(
                f"{self.path} is too large to be mirrored, and these ranks need files that other nodes hold. "
                f"Copy into that folder: {'; '.join(copies)}."
            )
        where = {rank: f" on {peers.name(rank)}" if len(peers.nodes()) > 1 else "" for rank, _, _ in lost}
        return "; ".join(f"{name}, from rank {listed[name]['rank']}, {fault}{where[r]}" for r, name, fault in lost)

    def check_parameters(self, shards: "Shards") -> None:
        saved = dict(self.manifest["parameters"])
        if odd := sorted(name for name in saved | shards.shapes if saved.get(name) != shards.shapes.get(name)):
            raise UserError(
                f"{self.path} trains other parameters than this model: {len(odd)} differ, such as {odd[0]} (shape "
                f"{saved.get(odd[0])} there, {shards.shapes.get(odd[0])} here). Undo the change to the model, "
                "or start afresh in another output_dir."
            )

    def fits(self, shards: "Shards") -> bool:
        """Whether the engine is laid out as the one that saved this, so that DeepSpeed itself can load it."""
        return self.manifest["layout"] == shards.layout and not shards.on_nvme

    @contextmanager
    def verified_files(self) -> Iterator[Path]:
        """A folder of links to the listed files, for load_checkpoint to read in the place of this one.

        DeepSpeed demands every rank's file on every node though it reads only its own, takes the folder's path for
        a glob pattern, and would unpickle a stray file that matches it.
        """
        with tempfile.TemporaryDirectory() as place:
            view = Path(place, "checkpoint")
            view.mkdir()
            for name in self.manifest["files"]:
                if (self.path / name).exists():
                    (view / name).symlink_to((self.path / name).absolute())
                else:
                    (view / name).touch()
            yield view

    def client_state(self, device: torch.device) -> dict[str, Any]:
        """What the first rank passed to save_checkpoint. A tensor that was on a GPU comes back on `device`."""
        places: Any = {f"cuda:{number}": str(device) for number in range(64)}
        return torch.load(self.path / self.manifest["client_state"], places, weights_only=False)

    def set_aside(self) -> None:
        """Keep it as evidence, under a name that no resume and no pruning looks at."""
        if self.path.exists():
            self.path.rename(atomic.unused_path(self.path.with_name(f"passed-over-{self.path.name}")))

    def delete(self) -> None:
        """Hidden first, so that a crash half-way leaves nothing that looks like a damaged checkpoint."""
        hidden = self.path.parent / folder.PARTIAL
        hidden.mkdir(exist_ok=True)
        self.path.rename(hidden / f"old-{self.path.name}")
        shutil.rmtree(hidden)
