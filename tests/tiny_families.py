"""Tiny configurations of many families: each one's own defaults, with every size that it has made small."""

import transformers as hf

SIZES = {
    **dict.fromkeys(("hidden_size", "n_embd", "d_model", "word_embed_proj_dim"), 32),
    **dict.fromkeys(("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "intermediate_size_mlp"), 48),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "num_layers", "n_layers"), 3),
    **dict.fromkeys(("num_attention_heads", "n_head", "num_heads", "n_heads", "attention_heads"), 4),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 16),
    **dict.fromkeys(("num_key_value_heads", "num_experts_per_tok", "moe_k"), 2),
    **dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "n_shared_experts"), 1),
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "rotary_dim": 4},
}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "head_dim": 4}
LATENT |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6}
WINDOW = {"sliding_window": 5}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
HYBRID = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8, "mamba_n_groups": 1}
GRANITE = {"residual_multiplier": 0.4, "logits_scaling": 2.0, "embedding_multiplier": 3.0, "attention_multiplier": 0.3}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
# By model type: what it needs besides SIZES, or what is particular to it and off by default.
ON_REPLAY = {
    **{name: {} for name in ("apertus", "arcee", "cohere", "ernie4_5", "ernie4_5_moe", "flex_olmo", "glm", "glm4")},
    **{name: {} for name in ("glm4_moe", "gpt_bigcode", "hunyuan_v1_dense", "minimax_m2", "ministral3", "nanochat")},
    **{name: {} for name in ("nemotron", "olmo", "olmoe", "opt", "phi", "qwen2_moe", "qwen3_moe", "seed_oss")},
    **{name: {} for name in ("smollm3", "stablelm")},
    **dict.fromkeys(("mixtral", "phi3", "phimoe", "starcoder2"), WINDOW),
    **dict.fromkeys(("cohere2", "exaone4", "gemma3_text", "gpt_oss", "olmo3", "vaultgemma"), MIXED),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), LATENT),
    **dict.fromkeys(("granite", "granitemoe"), GRANITE),
    **dict.fromkeys(("qwen3_next", "qwen3_5_moe_text"), HYBRID),
    "llama4_text": {"attention_chunk_size": 5, "num_experts_per_tok": 1},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"]},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "gemma4_text": WINDOW | {"global_head_dim": 8, "hidden_size_per_layer_input": 0},
}
# These compute attention outside transformers' interface.
ON_WHOLE_PASSES = {
    **{name: {} for name in ("bloom", "falcon", "gptj", "mpt")},
    "gpt_neo": {"attention_types": [[["global", "local", "global"], 1]], "window_size": 5},
}


def config(family, **changes):
    kind = hf.CONFIG_MAPPING[family]
    has = kind().to_dict()
    sizes = {name: size for name, size in SIZES.items() if name in has}
    return kind(**sizes | (ON_REPLAY | ON_WHOLE_PASSES).get(family, {}) | changes)
