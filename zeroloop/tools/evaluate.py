"""Measure a model on held-out rows: loss, perplexity and its answers. Other flags go to train.py, for the data."""

import gc
import json
import math
import tempfile
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from tqdm import tqdm

from zeroloop.checkpointing import checksums
from zeroloop.config import Settings, UserError, notice, print_rank0
from zeroloop.config.parse import convert_all, split_arguments
from zeroloop.config.verbosity import silence_libraries
from zeroloop.dataset.image_processor import Processor
from zeroloop.dataset.images import ImageRef
from zeroloop.dataset.report import counted
from zeroloop.dataset.store import IGNORE_INDEX
from zeroloop.model.generation import complete, load_saved, load_tokenizer
from zeroloop.run import identity
from zeroloop.tools import eval_scoring as scores
from zeroloop.tools import project
from zeroloop.tools import saved_model as trained
from zeroloop.tools.export import as_folder
from zeroloop.tools.flags import Parser
from zeroloop.tools.saved_model import Trained

# These choose among the run's own rows, and so say nothing of another dataset.
CHOICE_OF_ROWS = ("eval_dataset", "val_size", "max_samples", "dataset_config", "dataset_split", "eval_dataset_split")
Row = dict[str, Any]


def main(arguments: Sequence[str]) -> None:
    options, rest = parser().parse_known_args(arguments)
    stray, flags = split_arguments(rest)
    if stray:
        raise UserError(f"Unexpected argument {stray!r}. Give one model, and name the rows with --dataset.")
    if "output_dir" in flags:
        raise UserError("--output_dir is training's, and would do nothing here. Did you mean --output?")
    output, score = scores.check_output(options.output), scores.load_function(options.score)
    baseline = scores.read_baseline(options.baseline) if options.baseline else None
    if options.score and not options.max_new_tokens:
        raise UserError("--score needs answers, and --max_new_tokens 0 makes none. Drop one of them.")
    silence_libraries()
    source = trained.find(options)
    if options.base and not source.settings.model_name_or_path:
        raise UserError(f"{source.name} does not say what its base model is. Name it with --model_name_or_path.")
    recipe = recipe_of(source, flags)

    with as_folder(source) as saved:
        tokenizer, processor = load_tokenizer(saved, source.settings), None
        if hasattr(tokenizer, "image_processor"):
            tokenizer, processor = tokenizer.tokenizer, Processor(tokenizer)
            recipe |= processor.limits()  # which final/ keeps even away from its run
            if flags.keys() & {"image_min_pixels", "image_max_pixels"}:
                raise UserError("Images get the sizes that are saved with the model. Leave out the pixel limits.")
        name = source.settings.model_name_or_path if options.base else saved
        rows = measure(source, recipe, saved, [*rest, f"--loss_of={name}"])
        if not flags.keys() & {"dataset", "eval_dataset"}:
            warn_of_other_rows(source, rows[0]["of"])
        loss = sum(row["loss"] for row in rows) / sum(row["trained"] for row in rows)
        metrics = {"loss": loss, "perplexity": math.exp(min(loss, 700))}
        fingerprint = checksums.digest(
            [[row["input_ids"], row["labels"], *(image["digest"] for image in row["images"])] for row in rows]
        )
        if baseline and baseline["tokens"] != fingerprint:
            raise UserError(f"{options.baseline} was measured on other rows or tokens. Measure it again on these.")
        of_weights = {name: flags[name] for name in flags.keys() & {"precision", "bf16", "fp16", "quantization_bit"}}
        vars(source.settings).update({"precision": "auto"} | convert_all(Settings, of_weights, "on the command line"))
        lines = predict(name, tokenizer, processor, source.settings, rows, options)

    result = {"model": name if options.base else source.name, "rows": len(rows), "tokens": fingerprint}
    if output:  # first, so that a mistake in a scoring function loses no answer
        scores.write(output, lines, None)
    metrics |= scores.apply(score, lines)
    print_rank0(f"\n{'rows':12} {len(rows):,}\n" + "\n".join(f"{key:12} {value:.4f}" for key, value in metrics.items()))
    if output:
        scores.write(output, lines, result | {"metrics": metrics})
        print_rank0(f"Wrote {scores.PREDICTIONS} and {scores.METRICS} in {output}.")
    if baseline:
        scores.gate(metrics, baseline["metrics"], options.max_drop)


def parser() -> Parser:
    flags = Parser("evaluate", f"{__doc__} Without --dataset, it takes the rows that the run held out.")
    trained.add_flags(flags)
    flags.add_argument("--base", action="store_true", help="Measure the model that training started from instead.")
    flags.add_argument("--output", metavar="DIR", help="Write predictions.jsonl and metrics.json in this folder.")
    flags.add_number("--max_new_tokens", int, 0, 256, "The longest answer; 0 measures the loss alone.")
    flags.add_number("--batch_size", int, 1, 8, "Prompts that are answered at once.")
    flags.add_argument("--score", metavar="FILE.py:NAME", help="A function of (prediction, reference); high is good.")
    flags.add_argument("--baseline", metavar="DIR", help="An earlier --output. Exit with status 1 if this is worse.")
    flags.add_number("--max_drop", float, 0, 0.001, "How far a score may fall, or the loss rise, from the baseline.")
    return flags


def recipe_of(source: Trained, flags: dict[str, Any]) -> dict[str, Any]:
    """The run's settings that shape rows and loss, the user's own among them."""
    known = {each.name: each.metadata for each in fields(Settings)}
    wanted = {*trained.OVERRIDES, *CHOICE_OF_ROWS, "skip_bad_rows", "token_cache_dir", "media_dir"}
    recipe = {
        name: value
        for name, value in vars(source.settings).items()
        if value is not None and (name in wanted or name not in known or known[name]["defines_run"])
    }
    if "dataset" in flags:
        recipe = {name: value for name, value in recipe.items() if name not in CHOICE_OF_ROWS}
    elif not recipe["dataset"] or not (recipe["eval_dataset"] or recipe["val_size"] or "eval_dataset" in flags):
        raise UserError(f"{source.name} has no held-out rows of its own. Name some with --dataset.")
    if "eval_dataset" in flags:
        recipe.pop("val_size", None)
    return recipe


def measure(source: Trained, recipe: dict[str, Any], saved: str, flags: Sequence[str]) -> list[Row]:
    """Have train.py make the rows and their losses, so that edits to it and to data.py count."""
    code, used = identity.root_files(project.root()), source.record.get("root_files", {})
    if b"loss_of" not in code["train.py"]:  # it would start to train
        raise UserError(f"{project.root() / 'train.py'} has no `loss_of` mode. Copy that from a new `zeroloop init`.")
    if edited := [
        name for name, content in code.items() if used.get(name, checksums.digest(content)) != checksums.digest(content)
    ]:
        notice(f"The run was made with another {' and '.join(edited)} than that in {project.root()}, which is used.")
    if not source.is_adapter:
        recipe["model_name_or_path"] = saved
    if not source.settings.chat_template and (template := Path(saved, "chat_template.jinja")).is_file():
        recipe["chat_template"] = str(template)
    with tempfile.TemporaryDirectory(prefix="zeroloop-") as place:
        written, losses = Path(place, "settings-of-the-run.yaml"), Path(place, "losses.jsonl")
        written.write_text(yaml.safe_dump(recipe))
        project.train([str(written), *flags, f"--loss_file={losses}"])
        if not losses.exists():
            raise UserError("train.py measured nothing. Leave out the flags of its other modes, such as --preview.")
        gc.collect()  # its model leaves the GPU before the one that answers comes
        return [json.loads(line) for line in losses.read_text().splitlines()]


def warn_of_other_rows(source: Trained, found: str) -> None:
    """`val_size` draws from the rows that are kept, so one row more or less there gives another draw."""
    if source.record.get("held_out") not in (None, found):
        leak = " Some may have been trained on; --dataset names others." if source.settings.val_size else ""
        notice(f"These are not the rows or tokens that the run held out: the data, data.py or a flag differs.{leak}")


def predict(
    name: str, tokenizer: Any, processor: Processor | None, settings: Any, rows: list[Row], options: Any
) -> list[Row]:
    """A line for each row. Its prompt is all that precedes its last answer."""
    lines: list[Row] = []
    prompts, pictures, stop_ids = {}, dict[int, list[ImageRef]](), set()
    for number, row in enumerate(rows):
        taught = np.flatnonzero(np.array(row["labels"]) != IGNORE_INDEX)
        answer = np.split(taught, np.flatnonzero(np.diff(taught) > 1) + 1)[-1]
        prompt, reference = row["input_ids"][: answer[0]], row["input_ids"][answer[0] : answer[-1] + 1]
        stop_ids |= {reference[-1]} & {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        texts = {"prompt": tokenizer.decode(prompt), "reference": tokenizer.decode(reference, skip_special_tokens=True)}
        lines.append(texts | {"prediction": None, "loss": row["loss"] / row["trained"]})
        if processor and row["images"]:
            images = [ImageRef(**image | {"processor": processor}) for image in row["images"]]
            pictures[number] = processor.within({"input_ids": np.array(prompt), "images": images})
            lines[-1] |= {"prompt": counted(texts["prompt"]), "images": [each.name for each in pictures[number]]}
        if prompt:
            prompts[number] = prompt
    if options.max_new_tokens and len(prompts) < len(rows):
        notice(f"{len(rows) - len(prompts)} rows train every token, so they have no prompt and get no answer.")
    if not options.max_new_tokens or not prompts:
        return lines

    model = load_saved(name, settings)
    order = sorted(prompts, key=lambda number: -len(prompts[number]))  # little padding, and the heaviest batch first
    for start in tqdm(range(0, len(order), options.batch_size), "Answering", unit=" batches", delay=1, leave=False):
        batch = order[start : start + options.batch_size]
        shown = [picture for each in batch for picture in pictures.get(each, ())]
        answers = complete(model, tokenizer, [prompts[each] for each in batch], stop_ids, options.max_new_tokens, shown)
        for number, text in zip(batch, answers, strict=True):
            lines[number]["prediction"] = text
    return lines
