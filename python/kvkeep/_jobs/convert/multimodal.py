"""Takes the language model out of a checkpoint that has a vision encoder too."""

import re
from collections.abc import Mapping

from kvkeep._jobs.convert.safetensors import StoredTensor
from kvkeep._jobs.convert.settings import Settings

# By `model_type`: transformers' class, and the `model_type`s of its text part, the default first.
WRAPPERS = {
    "gemma3": ("Gemma3ForConditionalGeneration", ("gemma3_text",)),
    "mistral3": ("Mistral3ForConditionalGeneration", ("mistral", "ministral", "ministral3")),
}
_FROM_THE_TOP = ("bos_token_id", "eos_token_id", "quantization_config", "transformers_weights")
# Names come as they are published, or as transformers holds them in memory, after `model.`.
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
_TEXT = re.compile(r"^(model\.)?language_model\.")


def text_config(config: Settings) -> Settings:
    model_class, text_types = WRAPPERS[config.get("model_type", str)]
    config.require("architectures", [model_class])
    text = config.section("text_config")
    model_type = text.get("model_type", str, text_types[0])
    if model_type not in text_types or not text.fields:
        raise text.unsupported("model_type")
    return Settings(
        text.origin,
        text.fields
        | {name: config.fields[name] for name in _FROM_THE_TOP if name in config}
        | {"architectures": None, "model_type": model_type}
        | {"tie_word_embeddings": config.get("tie_word_embeddings", bool, True)},
    )


def text_tensors(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Under the names that they have in a checkpoint of the language model alone."""
    return {
        _TEXT.sub(r"\1", name): tensor
        for name, tensor in tensors.items()
        if not _VISION.match(name)
    }
