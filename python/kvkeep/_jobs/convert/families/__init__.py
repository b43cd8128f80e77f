"""The families of models that convert, a file each."""

from pathlib import Path

from kvkeep._jobs.convert import multimodal
from kvkeep._jobs.convert.architecture import Architecture
from kvkeep._jobs.convert.families.falcon_h1 import FalconH1
from kvkeep._jobs.convert.families.gemma3 import Gemma3
from kvkeep._jobs.convert.families.gpt_oss import GptOss
from kvkeep._jobs.convert.families.granite import Granite, Granite4, GraniteMoe
from kvkeep._jobs.convert.families.jamba import Jamba
from kvkeep._jobs.convert.families.lfm2 import Lfm2, Lfm2Moe
from kvkeep._jobs.convert.families.llama import Llama, Qwen2, Qwen3, Qwen3Moe, SmolLm3
from kvkeep._jobs.convert.families.mamba import Mamba, Mamba2
from kvkeep._jobs.convert.families.mistral import Ministral3, Mistral
from kvkeep._jobs.convert.families.nemotron_h import NemotronH
from kvkeep._jobs.convert.families.phi3 import Phi3
from kvkeep._jobs.convert.families.qwen3_next import Qwen3Next
from kvkeep._jobs.convert.settings import Settings
from kvkeep.errors import ModelError

BY_MODEL_TYPE: dict[str, type[Architecture]] = {
    "falcon_h1": FalconH1,
    "gemma3_text": Gemma3,
    "gpt_oss": GptOss,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "granitemoehybrid": Granite4,
    "jamba": Jamba,
    "lfm2": Lfm2,
    "lfm2_moe": Lfm2Moe,
    "llama": Llama,
    "mamba": Mamba,
    "mamba2": Mamba2,
    "ministral": Mistral,
    "ministral3": Ministral3,
    "mistral": Mistral,
    "nemotron_h": NemotronH,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_next": Qwen3Next,
    "smollm3": SmolLm3,
}


def read_architecture(folder: Path) -> Architecture:
    config = Settings.read(folder / "config.json")
    if is_text_part := config.get("model_type", str) in multimodal.WRAPPERS:
        config = multimodal.text_config(config)
    name = config.get("model_type", str)
    if name not in BY_MODEL_TYPE:
        known = ", ".join(sorted([*BY_MODEL_TYPE, *multimodal.WRAPPERS]))
        raise ModelError(
            f"cannot convert a {name!r} checkpoint, only {known}; "
            "use a GGUF file or repository of the model"
        )
    family = BY_MODEL_TYPE[name]
    architecture = family(Settings(config.origin, {**family.DEFAULTS, **config.fields}))
    architecture.is_text_part = is_text_part
    return architecture
