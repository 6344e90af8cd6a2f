"""Every causal family in Transformers that can be built small trains to its own loss, or is refused with a message."""

import contextlib
import io
import os
import traceback
from pathlib import Path

import deepspeed
import pytest
import torch
from support.equivalence import fast_line
from support.harness import byte_tokenizer, flags, fork, logged, write_rows
from support.small_models import ROWS, own_loss, small_model
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import train

KINDS = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
SHARES = 4
# Any other family that cannot be built small fails the test. Give it an entry in OVERRIDES, or else list it here.
UNBUILT = {
    *("blt", "dots3_note", "dots3_note_text"),  # their sizes have a structure of their own
    *("cohere_compass_text", "qwen4_exp", "qwen4_exp_text"),  # their default config is incomplete
    *("gemma4_assistant", "gemma4_unified_assistant", "musicgen", "musicgen_melody"),  # they need a second model
    "gemma3n",  # its tower needs timm
}
# Likewise, any other family that is refused fails it.
REFUSED = {
    *("cpmant", "reformer", "xlnet"),  # by name
    *("gemma3", "git", "got_ocr2"),  # their folders here have no image processor
    *("emu3", "mllama"),  # their causal class saves a config that no auto class opens
}


def try_family(kind, tokenizer):
    """Returns what became of it, and raises if that is anything but training, or an expected refusal or skip."""
    try:
        model = small_model(kind).eval()
        expected = own_loss(model, tokenizer)
        model.save_pretrained(kind)
    except Exception as error:
        assert kind in UNBUILT, f"It cannot be built small: {error}"
        return f"cannot be built small ({type(error).__name__})"
    tokenizer.save_pretrained(kind)

    if torch.distributed.is_initialized():  # the last run failed
        torch.distributed.destroy_process_group()
    # DeepSpeed would otherwise remember the last run's process group.
    deepspeed.comm.comm.cdb = None
    deepspeed.utils.groups._WORLD_GROUP = None
    settings = {"model_name_or_path": kind, "dataset": "rows.jsonl", "output_dir": f"{kind}-run", "save_nothing": True}
    settings |= {"max_steps": 1, "global_batch_size": len(ROWS), "logging_steps": 1, "lora_dropout": 0}
    output = io.StringIO()
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            train.main(flags(**settings))
    except SystemExit as stop:
        assert stop.code == 2, output.getvalue()
        assert kind in REFUSED, output.getvalue()
        assert not Path(f"{kind}-run/trainer_log.jsonl").exists(), output.getvalue()
        return f"refused ({output.getvalue().partition('error: ')[2].strip()})"
    assert logged(Path(f"{kind}-run")) == pytest.approx([expected], abs=1e-4)
    return fast_line(output.getvalue()) or "padded"


@pytest.mark.slow
@pytest.mark.parametrize("share", range(SHARES))
def test_each_family_trains_or_is_refused(tmp_path, share):
    """A process takes many families, since starting one costs more than a family's step."""
    write_rows(tmp_path / "rows.jsonl", ROWS)

    def sweep(rank):
        os.chdir(tmp_path)
        tokenizer = byte_tokenizer()
        for kind in KINDS[share::SHARES]:
            try:
                print(f"{kind}: {try_family(kind, tokenizer)}")
            except Exception:
                print(f"{kind}: FAILED")
                traceback.print_exc(limit=-4)

    output = fork(sweep, timeout=900).succeeded().output
    print(output)
    assert "FAILED" not in output
    assert "sequence packing" in output
