"""Tiny configs of recent families, as arguments of the `models` fixture. Each has what sets its family apart."""

ALTERNATING_WINDOW = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}

QWEN3_5 = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
    },
}
GEMMA4 = {"head_dim": 8, "global_head_dim": 16, "final_logit_softcapping": 3.0, **ALTERNATING_WINDOW}
GEMMA4_LARGE = GEMMA4 | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
EXPERTS = {"num_experts": 4, "moe_intermediate_size": 16}

FAMILIES = {
    "qwen3.5": {"kind": "qwen3_5_text", **QWEN3_5},
    "qwen3.5-moe": {
        "kind": "qwen3_5_moe_text",
        **QWEN3_5,
        **EXPERTS,
        "num_experts_per_tok": 2,
        "shared_expert_intermediate_size": 16,
    },
    "qwen3-moe": {"kind": "qwen3_moe", "head_dim": 16, **EXPERTS, "num_experts_per_tok": 2, "norm_topk_prob": True},
    "gemma4-e2b": {  # the last two layers borrow their keys and values, and each layer has embeddings of its own
        "kind": "gemma4_text",
        **GEMMA4,
        "num_hidden_layers": 4,
        "layer_types": 2 * ALTERNATING_WINDOW["layer_types"],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "vocab_size_per_layer_input": 264,
        "hidden_size_per_layer_input": 8,
    },
    "gemma4-26b-a4b": {"kind": "gemma4_text", **GEMMA4_LARGE, **EXPERTS, "enable_moe_block": True, "top_k_experts": 2},
    "gemma4-31b": {"kind": "gemma4_text", **GEMMA4_LARGE},
    "gemma3n": {
        "kind": "gemma3n_text",
        "head_dim": 8,
        **ALTERNATING_WINDOW,
        "num_kv_shared_layers": 0,
        "vocab_size_per_layer_input": 264,
        "hidden_size_per_layer_input": 8,
        "laurel_rank": 4,
        "activation_sparsity_pattern": [0.95, 0.0],
    },
    "gpt-oss": {
        "kind": "gpt_oss",
        "head_dim": 8,
        **ALTERNATING_WINDOW,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    },
    "olmo3": {"kind": "olmo3", **ALTERNATING_WINDOW},  # its norms come after attention and the MLP
    "lfm2": {"kind": "lfm2", "layer_types": ["conv", "full_attention"]},
}
