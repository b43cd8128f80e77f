"""The families of models that convert, a file each."""

from pathlib import Path

from kvkeep._jobs.convert.architecture import Architecture
from kvkeep._jobs.convert.families.falcon_h1 import FalconH1
from kvkeep._jobs.convert.families.granite import Granite4
from kvkeep._jobs.convert.families.jamba import Jamba
from kvkeep._jobs.convert.families.lfm2 import Lfm2, Lfm2Moe
from kvkeep._jobs.convert.families.llama import Llama, Qwen2, Qwen3
from kvkeep._jobs.convert.families.mamba import Mamba, Mamba2
from kvkeep._jobs.convert.families.nemotron_h import NemotronH
from kvkeep._jobs.convert.families.qwen3_next import Qwen3Next
from kvkeep._jobs.convert.settings import Settings
from kvkeep.errors import ModelError

BY_MODEL_TYPE: dict[str, type[Architecture]] = {
    "falcon_h1": FalconH1,
    "granitemoehybrid": Granite4,
    "jamba": Jamba,
    "lfm2": Lfm2,
    "lfm2_moe": Lfm2Moe,
    "llama": Llama,
    "mamba": Mamba,
    "mamba2": Mamba2,
    "nemotron_h": NemotronH,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_next": Qwen3Next,
}


def read_architecture(folder: Path) -> Architecture:
    config = Settings.read(folder / "config.json")
    name = config.get("model_type", str)
    if name not in BY_MODEL_TYPE:
        raise ModelError(
            f"cannot convert a {name!r} checkpoint, only {', '.join(BY_MODEL_TYPE)}; "
            "use a GGUF file or repository of the model"
        )
    if "quantization_config" in config:
        method = config.section("quantization_config").get("quant_method", str, "unknown method")
        raise ModelError(f"the checkpoint is quantised ({method}); use the original or a GGUF")
    family = BY_MODEL_TYPE[name]
    return family(Settings(config.origin, {**family.DEFAULTS, **config.fields}))
