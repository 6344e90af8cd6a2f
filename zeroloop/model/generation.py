"""Using a saved model through plain Transformers and PEFT, as whoever gets the result will: answers and losses."""

import json
import textwrap
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import PeftModel
from safetensors import SafetensorError
from tqdm import tqdm
from transformers import AutoConfig, AutoProcessor, AutoTokenizer
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from zeroloop.config.messages import UserError, notice, print_rank0, require
from zeroloop.dataset.collation import IGNORE_INDEX, Batch, collate
from zeroloop.distributed.context import DistContext
from zeroloop.model.device import DTYPES, choose_precision
from zeroloop.model.loading import (
    explain_failure,
    four_bits,
    from_pretrained,
    takes_images,
)
from zeroloop.model.log_prob_model import LogProbModel, LogProbOutput

NEW_TOKENS = 64


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def load_config(name: str, settings: Any) -> Any:
    """That of a whole model, or of an adapter's base."""
    name = settings.model_name_or_path if Path(name, "adapter_config.json").is_file() else name
    with explain_failure(name, "config"):
        return AutoConfig.from_pretrained(name, trust_remote_code=settings.trust_remote_code)


def load_tokenizer(name: str, settings: Any) -> Any:
    """Or an image-text model's processor. An adapter from elsewhere may have none, and then its base's serves."""
    kind = AutoProcessor if takes_images(load_config(name, settings)) else AutoTokenizer
    for module in ("PIL", "torchvision") if kind is AutoProcessor else ():
        require(module, "images", "An image-text model")
    adapter_alone = Path(name, "adapter_config.json").is_file() and not Path(name, "tokenizer_config.json").is_file()
    name = settings.model_name_or_path if adapter_alone else name
    with explain_failure(name, "tokenizer"):
        return kind.from_pretrained(name, trust_remote_code=settings.trust_remote_code)


def load_saved(name: str, settings: Any, device_map: Any = "auto") -> Any:
    """A whole model, or an adapter on `model_name_or_path`, which is in 4 bits if it was so in training."""
    adapter, dtype = Path(name, "adapter_config.json").is_file(), choose_precision(settings.precision, default_device())
    options = {"dtype": DTYPES[dtype], "trust_remote_code": settings.trust_remote_code}
    options |= {"quantization_config": four_bits(DTYPES[dtype])} if settings.quantization_bit else {}
    options["device_map"] = device_map if torch.cuda.is_available() else "cpu"  # `auto` would look for a disk
    base = settings.model_name_or_path if adapter else name
    with explain_failure(base, "weights"):
        model = from_pretrained(base, load_config(base, settings), **options)
    return with_saved_adapter(model, name) if adapter else model


def with_saved_adapter(base: Any, name: str, **options: Any) -> Any:
    """PEFT only warns of a weight that has no place or no value, and then answers as the base would."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*Found (missing|unexpected) adapter keys")
            return PeftModel.from_pretrained(base, name, **options)
    except torch.OutOfMemoryError:
        raise
    except (UserWarning, RuntimeError, ValueError, OSError, SafetensorError) as error:
        reason = textwrap.shorten(str(error), 200, placeholder="...").rstrip(".")
        raise UserError(
            f"The adapter in {name} is damaged, or does not fit its base model: {reason}. "
            "Copy it again, or name the model that it was trained from with --model_name_or_path."
        ) from None


def complete(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[list[int]],
    stop_ids: set[int],
    new_tokens: int,
    pictures: Sequence[Any] = (),
    **options: Any,
) -> list[str]:
    """Each prompt's continuation, up to the end of its turn. It is greedy unless `options` say otherwise.

    `pictures` are those of all the prompts, in order.
    """
    config, longest = model.config.get_text_config(), max(map(len, prompts))
    if not getattr(config, "rope_parameters", None) and (context := getattr(config, "max_position_embeddings", None)):
        if longest >= context:
            raise UserError(f"A prompt has {longest} tokens, and the model has only {context} positions. Shorten it.")
        new_tokens = min(new_tokens, context - longest)
    if getattr(config, "output_router_logits", False):  # the balancing loss fails on cached tokens
        config.output_router_logits = False
    own = model.generation_config.eos_token_id
    stops = sorted({*stop_ids, tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])} - {None})
    padding = stops[0] if stops else 0
    input_ids = torch.tensor([[padding] * (longest - len(each)) + each for each in prompts], device=model.device)
    for name, value in (pictures[0].processor.pixels(pictures, input_ids) if pictures else {}).items():
        options[name] = value.to(model.device, model.dtype if value.is_floating_point() else value.dtype)
    output = model.generate(
        input_ids=input_ids,
        attention_mask=torch.tensor([[0] * (longest - len(p)) + [1] * len(p) for p in prompts], device=model.device),
        max_new_tokens=new_tokens,
        eos_token_id=stops or None,
        pad_token_id=padding,
        # Many models ship with a penalty, which would punish the repeated quotes and keys of JSON.
        **{"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0} | options,
    )
    return tokenizer.batch_decode(output[:, longest:], skip_special_tokens=True)


def show_answers(settings: Any, folder: Path, tokenizer: Any, held_out: Any) -> None:
    """Print what the model answers to a few held-out prompts, before and after its training. One rank calls it."""
    final = folder / "final"
    if not held_out or settings.random_weights or not final.exists():
        notice("show_answers needs held-out rows, a model with real weights and final/, so it shows nothing.")
        return
    unset_hf_deepspeed_config()  # or else one rank would load a shard, and wait for the others
    tokenizer = tokenizer.tokenizer if hasattr(tokenizer, "image_processor") else tokenizer
    asked = [first_prompt(held_out[index][0]) for index in range(min(settings.show_answers, len(held_out)))]
    prompts, pictures = [prompt for prompt, _ in asked], [each for _, images in asked for each in images]
    try:
        before, after = (
            complete(load_saved(name, settings), tokenizer, prompts, held_out.stop_ids, NEW_TOKENS, pictures)
            for name in (settings.model_name_or_path, str(final))
        )
    except (UserError, torch.OutOfMemoryError) as error:  # the engine still holds its memory, and the run is finished
        reason = error if isinstance(error, UserError) else "a second model does not fit the memory."
        notice(f"No answers are shown: {reason} For some, run: zeroloop generate {folder}")
        return
    for (prompt, images), *answers in zip(asked, before, after, strict=True):
        lines = tokenizer.decode(prompt, skip_special_tokens=True).splitlines()
        question, old, new = (" ".join(text.split()) for text in (" | ".join(filter(str.strip, lines)), *answers))
        shown = f"\nimages  {', '.join(each.name for each in images)}" if images else ""
        print_rank0(f"{shown}\nprompt  {'...' * (len(question) > 120)}{question[-120:]}\nbefore  {old}\nafter   {new}")


def first_prompt(sequence: dict[str, Any]) -> tuple[list[int], list[Any]]:
    """The tokens before the first trained one, and the images among them."""
    prompt = sequence["input_ids"][: max(1, np.argmax(sequence["labels"] != IGNORE_INDEX))]
    images = sequence.get("images")
    return prompt.tolist(), images[0].processor.within({"input_ids": prompt, "images": images}) if images else []


@torch.no_grad()
def write_losses(settings: Any, rows: Any, summed_loss: Callable[[LogProbOutput, Batch], torch.Tensor]) -> None:
    """Write each row's first sequence, summed loss and trained tokens under `loss_of`, and what rows it is `of`."""
    device = default_device()
    saved = load_saved(settings.loss_of, settings, {"": device})
    if rows.largest_id >= saved.config.get_text_config().vocab_size:
        raise UserError(f"The rows hold token {rows.largest_id}, which {settings.loss_of} lacks. Use its tokenizer.")
    # Training's own wrapper, for its chunked head and its router loss.
    dist = DistContext()
    dist.device = device
    model = LogProbModel(saved, settings, dist)
    model.finish_setup(has_images=rows.has_images)
    model.eval()
    lines = []
    for index in tqdm(range(len(rows)), "Loss", unit=" rows", delay=1, leave=False):
        row = rows[index]
        batch = collate(row).to(device)
        line = {name: row[0][name].tolist() for name in ("input_ids", "labels")}
        line |= {"loss": summed_loss(model(batch), batch).item(), "trained": len(batch.targets), "of": rows.fingerprint}
        line["images"] = [vars(picture) | {"processor": None} for picture in row[0].get("images", ())]
        lines.append(json.dumps(line) + "\n")
    try:
        Path(settings.loss_file).write_text("".join(lines))
    except OSError as error:
        raise UserError(f"Cannot write {settings.loss_file}: {error.strerror}. Choose another loss_file.") from None
