"""The run's record, which becomes run.json: what was asked for, what defines the run, and what it ran on."""

import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from zeroloop.checkpointing.checksums import digest
from zeroloop.checkpointing.manifest import FORMAT
from zeroloop.config import Settings, UserError
from zeroloop.config.ds_config import read_ds_config
from zeroloop.dataset.store import TokenizedDataset
from zeroloop.distributed.context import DistContext
from zeroloop.run import identity, inputs
from zeroloop.run.folder import RunRecord

ONE_START_ONLY = ("start_over",)  # saved nowhere, so that no resume repeats it
NOT_SAVED = ("output_dir", "overwrite_output_dir", *ONE_START_ONLY)  # they are no part of the run's recipe
MAY_DIFFER_BY_NODE = ("output_dir", "resume_from_checkpoint", "preprocessing_num_workers", "token_cache_dir")


@dataclass(frozen=True)
class Invocation:
    """What train.py was started with. It is captured at once, before a value is resolved or a file is edited."""

    values: dict[str, Any]  # of all settings
    root: Path  # the folder of train.py
    root_files: dict[str, bytes]
    other_code: dict[str, str]  # a checksum by file name

    @classmethod
    def capture(cls, settings: Settings, root: Path) -> "Invocation":
        return cls(values_to_save(settings), root, identity.root_files(root), inputs.code_checksums(root, settings))


def values_to_save(settings: Settings) -> dict[str, Any]:
    return {name: value for name, value in identity.values_of(settings).items() if name not in ONE_START_ONLY}


def new_record(
    invocation: Invocation,
    settings: Settings,
    global_batch_size: int,
    train_dataset: TokenizedDataset,
    eval_dataset: TokenizedDataset | None,
    dist: DistContext,
) -> RunRecord:
    """A model on the Hub is downloaded here, since samples of its weights are part of the identity."""
    run_identity = dist.local_rank0_first(identity.identify, settings, train_dataset.fingerprint)
    run_identity["global_batch_size"] = global_batch_size
    weights = dist.local_rank0_first(inputs.weight_checksums, settings)
    data_files = {}
    for name, dataset in {"dataset": train_dataset, "eval_dataset": eval_dataset}.items():
        data_files[name] = dist.local_rank0_first(
            inputs.data_checksums, dataset.source_labels if dataset else (), settings
        )
    chat_template = dist.raise_on_all_ranks(identity.own_template, settings)
    return {
        "format": FORMAT,
        "identity": run_identity,
        "weights": weights,
        "data_files": data_files,
        "chat_template": dist.broadcast_object(chat_template),
        "stop_ids": sorted(train_dataset.stop_ids),
        "held_out": eval_dataset.fingerprint if eval_dataset else None,
        "released_rules": any(dataset.released_rules for dataset in (train_dataset, eval_dataset) if dataset),
        "root_files": {name: digest(content) for name, content in invocation.root_files.items()},
        "packages": identity.package_versions(),
        "given": {name: invocation.values[name] for name in sorted(settings.given) if name not in NOT_SAVED},
        "asked": invocation.values,
        "working_folder": os.getcwd(),
        "other_code": invocation.other_code,
    }


def check_nodes_agree(record: RunRecord, settings: Settings, dist: DistContext) -> None:
    """Nodes with different data, settings or code would train different runs, or hang."""
    paths = {field.name for field in fields(settings) if field.metadata.get("path")}  # compared by content below
    facts = {name: value for name, value in record["asked"].items() if name not in (*paths, *MAY_DIFFER_BY_NODE)}
    facts |= {identity.BY_CONTENT.get(name, name): value for name, value in record["identity"].items()}
    facts |= {f"the content of {name}": checksum for name, checksum in record["weights"].items()}
    facts |= {name: getattr(settings, name) for name in ONE_START_ONLY}
    facts["resume_from_checkpoint"] = bool(settings.resume_from_checkpoint)
    facts["the DeepSpeed config"] = without_paths(read_ds_config(settings.deepspeed)) if settings.deepspeed else None
    facts["the held-out rows' tokens"] = record["held_out"]
    facts["zeroloop's code"] = identity.package_fingerprint()
    facts |= record["root_files"]
    facts |= {f"the version of {name}": version for name, version in record["packages"].items()}

    first, *others = dist.all_gather_object(facts)
    for rank, other in enumerate(others, start=1):
        differing = sorted(name for name in first | other if first.get(name) != other.get(name))
        if differing:
            raise UserError(
                f"{dist.node_name(rank)} differs from {dist.node_name(0)} in {', '.join(differing)}. "
                "Give every node the same files, packages and settings."
            )


def without_paths(section: Any) -> Any:
    """A DeepSpeed config without keys such as nvme_path, which may differ by node."""
    if not isinstance(section, dict):
        return section
    return {key: without_paths(value) for key, value in section.items() if not key.endswith("_path")}
