"""A small model of any causal family in Transformers, and its own loss on two short rows."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from support.harness import SIZES, conversations
from support.reference import encode, mean_loss

ROWS = [[message | {"content": message["content"][:12]} for message in row] for row in conversations(2)]
MAX_PARAMETERS = 8_000_000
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
    "unpadded_vocab_size": SIZES["vocab_size"],
    **dict.fromkeys(["is_decoder", "causal"], True),
    "num_kv_shared_layers": 0,
}
# What a family needs besides, since its sizes have other names or must agree with one another.
OVERRIDES = {
    "cpmant": {"dim_ff": 48, "dim_head": 8},
    "cwm": {"eos_token_id": [257]},
    "dbrx": {
        "d_model": 32,
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32, "hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 16},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"expert_ffn_hidden_size": 16, "zero_expert_num": 2},
    "mamba2": {"num_heads": 8},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"], "feed_forward_size": 48},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 32},
    "roc_bert": {"shape_vocab_size": 8, "pronunciation_vocab_size": 8},
    "xlnet": {"d_head": 8, "d_inner": 48},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]},
    "zamba2": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}


def small_values(defaults):
    """Without dropout or a router's noise, so that the loss in training can be compared."""
    values = defaults.to_dict()
    names = values.keys() | defaults.attribute_map.keys()
    changes = {name: value for name, value in SMALL.items() if name in names}
    if values.get("bos_token_id") is not None:  # some configs require one
        changes["bos_token_id"] = 1
    for name, value in values.items():
        if ("drop" in name or "jitter" in name) and type(value) is float:
            changes[name] = 0.0
    if "kv_lora_rank" in changes:  # latent attention has no grouped queries
        changes["num_key_value_heads"] = SMALL["num_attention_heads"]
    if "layer_types" in values and len(set(defaults.layer_types or ())) == 2:
        changes["layer_types"] = list(dict.fromkeys(defaults.layer_types))
    for name in defaults.sub_configs:
        if part := getattr(defaults, name, None):
            changes[name] = small_values(part) | ({"model_type": part.model_type} if part.model_type else {})
    return changes


def small_model(kind):
    config = AutoConfig.for_model(kind, **small_values(AutoConfig.for_model(kind)) | OVERRIDES.get(kind, {}))
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(config).num_parameters()
    if size > MAX_PARAMETERS:
        raise MemoryError(f"It has {size:,} parameters, so it has sizes under other names.")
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
