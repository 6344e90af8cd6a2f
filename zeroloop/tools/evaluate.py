"""`zeroloop evaluate`: a model's loss, perplexity and answers on an eval dataset.

train.py tokenizes the rows and computes their losses (eval_loss.py). Then each row's last answer is generated
(eval_predictions.py) and scored (eval_scoring.py), and the results are saved and compared (eval_results.py).
"""

import math
from collections.abc import Sequence

from zeroloop.checkpointing import checksums
from zeroloop.config import Settings, UserError, print_rank0
from zeroloop.config.parse import convert_all, split_arguments
from zeroloop.config.verbosity import silence_libraries
from zeroloop.dataset.image_processor import Processor
from zeroloop.model.inference import load_tokenizer
from zeroloop.model.loading import Tokenizer, text_tokenizer
from zeroloop.model.row_losses import RowLoss
from zeroloop.tools import eval_loss, eval_predictions, eval_results, eval_scoring
from zeroloop.tools.eval_loss import TrainFlags
from zeroloop.tools.export import as_pretrained
from zeroloop.tools.flags import Parser
from zeroloop.tools.saved_model import add_model_arguments, open_saved_model

DESCRIPTION = (
    "Measure a model's loss, perplexity and answers on the run's eval dataset, or on --dataset. "
    "Flags that are not listed here go to train.py, which prepares the data."
)
MODEL_LOADING_FLAGS = ("precision", "bf16", "fp16", "quantization_bit")
MAX_EXPONENT = 700  # math.exp overflows a little above this


def main(arguments: Sequence[str]) -> None:
    # Whatever can be refused is refused first, before the slow work.
    options, train_arguments = build_parser().parse_known_args(arguments)
    train_flags = read_train_flags(train_arguments)
    output = eval_results.make_output_folder(options.output) if options.output else None
    score_function = eval_scoring.load_score_function(options.score) if options.score else None
    baseline = eval_results.read_baseline(options.baseline) if options.baseline else None
    if options.score and not options.max_new_tokens:
        raise UserError("--score needs answers, and --max_new_tokens 0 generates none. Drop one of them.")
    silence_libraries()
    source = open_saved_model(options)
    base_name = source.settings.model_name_or_path
    if options.base and not base_name:
        raise UserError(f"{source.name} does not say what its base model is. Name it with --model_name_or_path.")
    recipe = eval_loss.build_recipe(source, train_flags)

    with as_pretrained(source) as pretrained_name:
        model_name = base_name if options.base else pretrained_name
        tokenizer = load_tokenizer(pretrained_name, source.settings)
        processor = image_processor(tokenizer, train_flags)
        if processor:
            recipe |= processor.limits()  # final/ keeps its pixel limits there, even away from its run
        recipe |= eval_loss.tokenizer_settings(source, pretrained_name)

        rows = eval_loss.compute_row_losses(source, recipe, train_arguments, model_name)
        if "dataset" not in train_flags and "eval_dataset" not in train_flags:
            eval_loss.warn_if_rows_differ_from_run(source, rows)
        metrics = loss_metrics(rows)
        fingerprint = rows_fingerprint(rows)
        if baseline and baseline["tokens"] != fingerprint:
            raise UserError(f"{options.baseline} was measured on other rows or tokens. Measure it again on these.")

        settings = generation_settings(source.settings, train_flags)
        predictions = eval_predictions.predict(
            model_name,
            settings,
            text_tokenizer(tokenizer),
            processor,
            rows,
            options.max_new_tokens,
            options.batch_size,
            source.unsaved_stop_ids(tokenizer),
        )

    if output:  # before scoring too, so that a bug in the user's function loses no answer
        eval_results.write_predictions(output, predictions)
    metrics |= eval_scoring.score_predictions(predictions, score_function)
    print_metrics(len(rows), metrics)
    if output:
        reported_name = base_name if options.base else source.name
        summary = eval_results.Summary(model=reported_name, rows=len(rows), tokens=fingerprint, metrics=metrics)
        eval_results.write_predictions(output, predictions)
        eval_results.write_summary(output, summary)
        print_rank0(f"Wrote {eval_results.PREDICTIONS} and {eval_results.METRICS} in {output}.")
    if baseline:
        eval_results.exit_if_worse(metrics, baseline["metrics"], options.max_drop)


def build_parser() -> Parser:
    parser = Parser("evaluate", DESCRIPTION)
    add_model_arguments(parser)
    parser.add_argument("--base", action="store_true", help="Evaluate the model that training started from instead.")
    parser.add_argument("--output", metavar="DIR", help="Write predictions.jsonl and metrics.json in this folder.")
    parser.add_number("--max_new_tokens", int, 0, 256, "The most tokens in an answer; 0 measures only the loss.")
    parser.add_number("--batch_size", int, 1, 8, "The batch size for generation.")
    parser.add_argument(
        "--score", metavar="FILE.py:NAME", help="A metric of (prediction, reference); higher is better."
    )
    parser.add_argument("--baseline", metavar="DIR", help="An earlier --output. Exit with status 1 if this is worse.")
    parser.add_number("--max_drop", float, 0, 0.001, "How far a score may fall, or the loss rise, from the baseline.")
    return parser


def read_train_flags(train_arguments: Sequence[str]) -> TrainFlags:
    positional, flags = split_arguments(train_arguments)
    if positional:
        raise UserError(f"Unexpected argument {positional!r}. Give one model, and name the data with --dataset.")
    if "output_dir" in flags:
        raise UserError("--output_dir is a flag of training, and would do nothing here. Did you mean --output?")
    return flags


def image_processor(tokenizer: Tokenizer, train_flags: TrainFlags) -> Processor | None:
    """None for a text model."""
    if not hasattr(tokenizer, "image_processor"):
        return None
    if "image_min_pixels" in train_flags or "image_max_pixels" in train_flags:
        raise UserError("Images get the sizes that are saved with the model. Leave out the pixel limits.")
    return Processor(tokenizer)


def generation_settings(settings: Settings, train_flags: TrainFlags) -> Settings:
    """Generate in the precision and quantization in which train.py computed the loss."""
    loading_flags = {name: value for name, value in train_flags.items() if name in MODEL_LOADING_FLAGS}
    overrides = {"precision": "auto"} | convert_all(Settings, loading_flags, "on the command line")
    return settings.with_values(**overrides)


def loss_metrics(rows: list[RowLoss]) -> dict[str, float]:
    """The mean loss per target token, and its perplexity."""
    loss = sum(row["loss"] for row in rows) / sum(row["trained"] for row in rows)
    return {"loss": loss, "perplexity": math.exp(min(loss, MAX_EXPONENT))}


def rows_fingerprint(rows: list[RowLoss]) -> str:
    """A digest of the tokens, labels and images. Two evaluations are comparable only if theirs are equal."""
    contents = []
    for row in rows:
        image_digests = [image["digest"] for image in row["images"]]
        contents.append([row["input_ids"], row["labels"], *image_digests])
    return checksums.digest(contents)


def print_metrics(row_count: int, metrics: dict[str, float]) -> None:
    print_rank0(f"\n{'rows':12} {row_count:,}")
    for name, value in metrics.items():
        print_rank0(f"{name:12} {value:.4f}")
