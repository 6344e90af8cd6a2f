"""What to tell a user whose command describes another run than the one in output_dir."""

import json
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from zeroloop.config.values import SettingValue
from zeroloop.run.final import FINAL
from zeroloop.run.folder import RECIPE, RunRecord
from zeroloop.run.identity import SEEN_IN_THE_TOKENS

LENGTH_SETTINGS = {"num_train_epochs", "max_steps"}
MODEL_SETTINGS = ("model_name_or_path", "adapter_name_or_path")


@dataclass(frozen=True)
class Refusal:
    folder: Path
    saved: RunRecord  # of the run in the folder; empty if it is lost
    current: RunRecord
    finished: bool
    changes: dict[str, str]  # a description for each thing that differs
    checkpoint: Path | None  # the newest, if the current settings could go on from it
    launcher: str  # the command that precedes the recipe

    def message(self) -> str:
        state = "finished" if self.finished else "unfinished"
        sentences = [f"{self.folder} holds a different, {state} run. What differs: {'; '.join(self.changes.values())}."]
        changed_inputs = self.changed_inputs()
        if changed_inputs:
            sentences.append(f"Since its last start, {', '.join(changed_inputs)}.")

        if self.finished:
            sentences.append("Choose another --output_dir, or add --start_over or --overwrite_output_dir")
        elif changed_inputs:
            sentences.append("To continue it, put that back as it was. Or add --start_over")
        else:
            sentences.append(
                "To continue it, give its settings again. Or choose another --output_dir, or add --start_over"
            )
        sentences.append("to move it aside and begin at step 1.")
        if self.checkpoint:
            sentences.append(f"To go on from {self.checkpoint.name} with these changes:\n  {self.command()}")
        elif self.finished and self.changes.keys() <= LENGTH_SETTINGS:
            sentences.append(self.how_to_start_from_final())
        return " ".join(sentences)

    def changed_inputs(self) -> list[str]:
        """What has changed under the same name, which giving the run's settings again would not undo."""
        descriptions = self.changed_data_files()
        for name in MODEL_SETTINGS:
            if name in self.changes and self.asks_for_the_same(name, "model_revision", "random_weights"):
                descriptions.append(f"{self.current['asked'][name]} has changed")

        only_tokens_differ = "dataset" in self.changes and self.changes.keys() <= {"dataset", "held_out"}
        if only_tokens_differ and not descriptions and self.asks_for_the_same(*SEEN_IN_THE_TOKENS):
            if self.saved.get("root_files", {}).get("data.py") != self.current["root_files"].get("data.py"):
                return ["data.py has changed"]
            return ["the data, its images, its dataset_info.json or the model's tokenizer has changed"]
        return descriptions

    def asks_for_the_same(self, *names: str) -> bool:
        return all(self.saved.get("asked", {}).get(name) == self.current["asked"][name] for name in names)

    def how_to_start_from_final(self) -> str:
        is_adapter = self.current["asked"]["finetuning_type"] == "lora"
        setting = "adapter_name_or_path" if is_adapter else "model_name_or_path"
        return (
            "It has no checkpoint that this run could go on from. To train its weights further with a new optimizer "
            f"state, give --{setting} {shlex.quote(str(self.folder / FINAL))} and another --output_dir."
        )

    def changed_data_files(self) -> list[str]:
        """A file that was only moved or renamed is not among them."""
        setting_of = {"dataset": "dataset", "held_out": "eval_dataset"}
        descriptions = []
        for key, setting in setting_of.items():
            same_names = self.asks_for_the_same(setting)
            if key not in self.changes:
                continue
            now = self.current["data_files"][setting]
            if "data_files" not in self.saved:
                descriptions += [f"{' or '.join(now)} may have changed"] if now and same_names else []
                continue
            before = self.saved["data_files"][setting]
            descriptions += [f"{name} has changed" for name in now if before.get(name, now[name]) != now[name]]
            if same_names:  # so they name a folder or a glob
                added = [name for name in now if name not in before and now[name] not in before.values()]
                gone = [name for name in before if name not in now and before[name] not in now.values()]
                descriptions += [f"{name} was added" for name in added] + [f"{name} is gone" for name in gone]
        return list(dict.fromkeys(descriptions))

    def command(self) -> str:
        """The run's own recipe, and a flag for each setting that the user gives differently."""
        given_before = self.saved.get("given", {})
        asked = self.current["asked"]
        words = [str(self.folder / RECIPE), "--output_dir", str(self.folder)]
        for name in sorted({*given_before, *self.current["given"]} & asked.keys() - {"resume_from_checkpoint"}):
            if name not in given_before or given_before[name] != asked[name]:
                words += [f"--{name}", as_flag_value(asked[name])]
        words += ["--resume_from_checkpoint", str(self.checkpoint)]
        return f"{self.launcher} {shlex.join(words)}"


def as_flag_value(value: SettingValue) -> str:
    if value is None or value == []:
        return "none"
    if isinstance(value, list):
        return ",".join(map(str, value))
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value if isinstance(value, str) else json.dumps(value)


def launcher_command(root: Path, world_size: int) -> str:
    """How to start the train.py in `root` from the working directory, as this start was or on as many ranks."""
    folder = Path() if root == Path.cwd() else root
    if world_size > 1 or os.environ.get("ZEROLOOP_STATUS"):
        return shlex.join(["bash", str(folder / "launch.sh"), "start"])
    return shlex.join(["python", str(folder / "train.py")])
