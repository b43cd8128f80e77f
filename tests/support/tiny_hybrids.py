"""The settings of small hybrid and recurrent models, as transformers' config classes take them.
Sizes differ from each other, and no multiplier is 1, so that a mix-up shows."""

import copy

from tiny_checkpoint import BOS, EOS, VOCAB_SIZE

SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 96}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
MAMBA2 = {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 16, "mamba_chunk_size": 16}
GRANITE = {
    **ATTENTION,
    **MAMBA2,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "shared_intermediate_size": 32,
    "attention_multiplier": 0.4,
    "embedding_multiplier": 3.0,
    "logits_scaling": 0.8,
    "residual_multiplier": 0.6,
}
LFM2 = ATTENTION | ROPE | {"layer_types": ["conv", "full_attention", "conv"]}
NEMOTRON = {
    **ATTENTION,
    "head_dim": 32,
    "mamba_num_heads": 6,
    "mamba_head_dim": 16,
    "ssm_state_size": 16,
    "n_groups": 3,
    "chunk_size": 16,
}
# name: (model_type, what it adds to SIZES)
_MODELS = {
    "mamba": ("mamba", {"state_size": 8, "use_conv_bias": False}),
    "mamba2": (
        "mamba2",
        {"num_heads": 8, "head_dim": 16, "state_size": 32, "n_groups": 2, "chunk_size": 16},
    ),
    "jamba": (
        "jamba",
        ATTENTION | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4},
    ),
    "lfm2": ("lfm2", LFM2 | {"block_multiple_of": 32, "block_ffn_dim_multiplier": 1.2}),
    "lfm2 with experts": (
        "lfm2_moe",
        {
            **LFM2,
            "num_dense_layers": 1,
            "num_experts": 6,
            "moe_intermediate_size": 32,
            "routed_scaling_factor": 1.5,
        },
    ),
    "granite": (
        "granitemoehybrid",
        GRANITE | {"num_local_experts": 0, "tie_word_embeddings": True},
    ),
    "granite with experts": (
        "granitemoehybrid",
        GRANITE | ROPE | {"position_embedding_type": "rope", "attention_bias": True},
    ),
    "nemotron": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M*-M", "mlp_bias": True}),
    "nemotron with experts": (
        "nemotron_h",
        {
            **NEMOTRON,
            "hybrid_override_pattern": "ME*E",
            "moe_intermediate_size": 64,
            "moe_shared_expert_intermediate_size": 96,
            "moe_latent_size": 32,
            "routed_scaling_factor": 2.5,
        },
    ),
    "qwen3_next": (
        "qwen3_next",
        {
            **ATTENTION,
            **ROPE,
            "head_dim": 32,
            "full_attention_interval": 2,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 6,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 64,
        },
    ),
    "falcon_h1": (
        "falcon_h1",
        {
            **ATTENTION,
            **ROPE,
            **MAMBA2,
            "mamba_d_ssm": 96,
            "mamba_rms_norm": True,
            "mamba_norm_before_gate": False,
            "tie_word_embeddings": True,
            "attention_in_multiplier": 1.2,
            "attention_out_multiplier": 0.7,
            "embedding_multiplier": 3.0,
            "key_multiplier": 0.6,
            "lm_head_multiplier": 0.8,
            "mlp_multipliers": [1.5, 0.5],
            "ssm_in_multiplier": 1.3,
            "ssm_multipliers": [0.6, 0.8, 1.2, 1.5, 0.4],
            "ssm_out_multiplier": 0.9,
        },
    ),
}
NAMES = list(_MODELS)


def settings(name, **changes):
    model_type, own = _MODELS[name]
    return copy.deepcopy({"model_type": model_type} | SIZES | own | changes)
