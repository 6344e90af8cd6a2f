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
from support.harness import SIZES, byte_tokenizer, conversations, flags, fork, logged, write_rows
from support.reference import encode, mean_loss
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import train

ROWS = [[message | {"content": message["content"][:12]} for message in row] for row in conversations(2)]
MAX_PARAMETERS = 2_000_000
KINDS = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
SHARES = 4
# Each applies to the families whose config has that name.
SMALL = SIZES | {
    "pad_token_id": 0,
    "head_dim": 8,
    "global_head_dim": 16,
    "rotary_dim": 4,
    "sliding_window": 24,
    "vocab_size_per_layer_input": SIZES["vocab_size"],
    **dict.fromkeys(["num_layers", "decoder_layers", "encoder_layers"], 2),
    **dict.fromkeys(["num_heads", "decoder_attention_heads", "encoder_attention_heads"], 4),
    **dict.fromkeys(["ffn_dim", "decoder_ffn_dim", "encoder_ffn_dim", "ffn_hidden_size", "intermediate_size_mlp"], 48),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["num_experts_per_tok", "moe_k", "moe_topk", "linear_num_key_heads", "linear_num_value_heads"], 2),
    **dict.fromkeys(["n_group", "topk_group", "n_groups", "mamba_n_groups", "first_k_dense_replace"], 1),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"], 16),
    **dict.fromkeys(["moe_shared_expert_intermediate_size", "kv_lora_rank", "q_lora_rank", "word_embed_proj_dim"], 16),
    **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "hidden_size_per_layer_input"], 8),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "state_size", "ssm_state_size"], 8),
    **dict.fromkeys(["mamba_d_state", "mamba_n_heads", "mamba_d_head", "mamba_num_heads", "mamba_head_dim"], 8),
    **dict.fromkeys(["chunk_size", "mamba_chunk_size"], 16),
    "is_decoder": True,
    "num_kv_shared_layers": 0,
}


def small_model(kind):
    """Without dropout or a router's noise, so that its loss in training can be compared."""
    defaults = AutoConfig.for_model(kind)
    names = defaults.to_dict().keys() | defaults.attribute_map.keys()
    changes = {name: value for name, value in SMALL.items() if name in names}
    for name, value in defaults.to_dict().items():
        if ("drop" in name or "jitter" in name) and type(value) is float:
            changes[name] = 0.0
    if "kv_lora_rank" in changes:  # latent attention has no grouped queries
        changes["num_key_value_heads"] = SMALL["num_attention_heads"]
    if "layer_types" in names and len(set(defaults.layer_types or ())) == 2:
        changes["layer_types"] = list(dict.fromkeys(defaults.layer_types))
    config = AutoConfig.for_model(kind, **changes)
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > MAX_PARAMETERS:
            raise MemoryError("It has sizes under other names.")
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config)


def own_loss(model, tokenizer):
    """From its logits, since some families' own loss does not shift the labels."""

    def forward(input_ids, labels):
        output = model(input_ids=input_ids, use_cache=False)
        output.loss = torch.nn.functional.cross_entropy(output.logits[0, :-1], labels[0, 1:])
        return output

    forward.device = model.device
    with torch.no_grad():
        return mean_loss(forward, [encode(tokenizer, row) for row in ROWS]).item()


def try_family(kind, tokenizer):
    """Returns what became of it, and raises if that is anything but training or a refusal."""
    try:
        model = small_model(kind).eval()
        expected = own_loss(model, tokenizer)
        model.save_pretrained(kind)
    except Exception as error:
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
