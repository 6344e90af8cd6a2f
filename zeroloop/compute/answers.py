"""What the model answers to a few held-out prompts, before and after its training."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from zeroloop.compute.batch import UNTRAINED
from zeroloop.compute.device import DTYPES, Job
from zeroloop.config.messages import notice, say

NEW_TOKENS = 64


def show_answers(run: Job, tokenizer: Any, held_out: Any) -> None:
    """Answer with plain Transformers and PEFT from final/, as whoever uses the result will."""
    settings, final = run.settings, Path(run.folder) / "final"
    if not settings.show_answers or run.rank:
        return
    if not held_out or settings.random_weights or not final.exists():
        notice("show_answers needs held-out rows, real weights and final/, so there is nothing to show.")
        return
    unset_hf_deepspeed_config()  # or else one rank would load a shard, and wait for the others

    def load(name: str | Path) -> Any:
        options = {"dtype": DTYPES[settings.precision], "trust_remote_code": settings.trust_remote_code}
        return AutoModelForCausalLM.from_pretrained(name, device_map="auto", **options)

    sequences = [held_out[index][0] for index in range(min(settings.show_answers, len(held_out)))]
    prompts = [each["input_ids"][: max(1, np.argmax(each["labels"] != UNTRAINED))].tolist() for each in sequences]
    model = load(settings.model_name_or_path)
    before = [answer(model, tokenizer, prompt, held_out.stop_ids) for prompt in prompts]
    model = PeftModel.from_pretrained(model, final) if settings.finetuning_type == "lora" else load(final)
    for prompt, old in zip(prompts, before, strict=True):
        question = " ".join(tokenizer.decode(prompt, skip_special_tokens=True).split())
        say(f"\nprompt  {'...' * (len(question) > 110)}{question[-110:]}\nbefore  {old}")
        say(f"after   {answer(model, tokenizer, prompt, held_out.stop_ids)}")


def answer(model: Any, tokenizer: Any, prompt: list[int], stop_ids: set[int]) -> str:
    ids = torch.tensor([prompt], device=model.device)
    stops = sorted({*stop_ids, tokenizer.eos_token_id} - {None})
    output = model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        eos_token_id=stops or None,
        pad_token_id=0,
    )
    return " ".join(tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True).split())
