"""The config.json of small models of the families that have only attention, with the keys that
their published checkpoints have. Windows and original contexts are shorter than a test's prompt."""

import copy

from tiny_hybrids import ATTENTION, SIZES

_GEMMA = {
    "model_type": "gemma3_text",
    "head_dim": 32,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 20,
    "rope_local_base_freq": 20,
    "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
    "sliding_window": 16,
    "sliding_window_pattern": 2,
}
_MISTRAL = {"model_type": "mistral", "head_dim": 32, "sliding_window": None}
_GRANITE = {
    "attention_multiplier": 0.4,
    "embedding_multiplier": 3.0,
    "logits_scaling": 0.8,
    "residual_multiplier": 0.6,
    "tie_word_embeddings": True,
}
_GPT_OSS = {
    "model_type": "gpt_oss",
    "head_dim": 32,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "max_position_embeddings": 512,
    "num_experts_per_tok": 2,
    "num_local_experts": 5,
    "rope_scaling": {
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "factor": 16.0,
        "original_max_position_embeddings": 32,
        "rope_type": "yarn",
        "truncate": False,
    },
    "sliding_window": 16,
    "swiglu_limit": 7.0,
}
_MODELS = {
    "gemma3": _GEMMA | {"final_logit_softcapping": 5.0},
    "gemma3 with vision": _GEMMA,
    "mistral": _MISTRAL,
    "ministral3 with vision": {
        "model_type": "ministral3",
        "head_dim": 32,
        "rope_theta": None,
        "rope_parameters": {
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "factor": 16.0,
            "llama_4_scaling_beta": 0.3,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 16,
            "rope_theta": 50.0,
            "rope_type": "yarn",
            "type": "yarn",
        },
    },
    "phi3": {"model_type": "phi3", "sliding_window": 64},
    "phi4-mini": {
        "model_type": "phi3",
        "original_max_position_embeddings": 32,
        "partial_rotary_factor": 0.75,
        "rope_scaling": {
            "long_factor": [1, 1.5, 2, 4, 8, 16],
            "short_factor": [1, 1.1, 1.2, 1.3, 1.5, 2],
            "type": "longrope",
        },
        "sliding_window": 262144,
        "tie_word_embeddings": True,
    },
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 5, "no_rope_layers": [1, 1, 1, 0, 1]},
    "granite3": _GRANITE | {"model_type": "granite", "attention_bias": True, "mlp_bias": True},
    "granite3 with experts": _GRANITE | {"model_type": "granitemoe", "num_local_experts": 5},
    "qwen3 with experts": {
        "model_type": "qwen3_moe",
        "head_dim": 32,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
        "num_experts": 5,
        "num_experts_per_tok": 2,
    },
    "gpt-oss": _GPT_OSS,
}
NAMES = list(_MODELS)
_WRAPPERS = {
    "gemma3_text": ("gemma3", "siglip_vision_model"),
    "ministral3": ("mistral3", "pixtral"),
}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 32}


def settings(name, **changes):
    """`changes` are to the language model."""
    shared = SIZES | ATTENTION | {"max_position_embeddings": 256, "rope_theta": 50.0}
    text = copy.deepcopy(shared | _MODELS[name] | changes)
    if not name.endswith("with vision"):
        return text
    model_type, vision_type = _WRAPPERS[text["model_type"]]
    vision = _VISION | {"model_type": vision_type, "num_attention_heads": 2}
    return {"model_type": model_type, "text_config": text, "vision_config": vision}
