"""Defaults for generation: from generation_config.json to what
src/server/llama/generation_defaults.h reads."""

import sys
from pathlib import Path

import gguf

from kvkeep._jobs.convert.settings import Settings
from kvkeep.errors import ModelError

# transformers' field: (GGUF's key, type, lowest, highest, the value that does nothing). The keys
# are llama.cpp's, where it has one.
_CARRIED: dict[str, tuple[str, type[int | float], float, float, float | None]] = {
    "temperature": ("general.sampling.temp", float, 0, 100, 1),
    "top_k": ("general.sampling.top_k", int, -1, 2**31 - 1, 0),
    "top_p": ("general.sampling.top_p", float, 0, 1, 1),
    "min_p": ("general.sampling.min_p", float, 0, 1, 0),
    "repetition_penalty": ("general.sampling.penalty_repeat", float, 0.01, 100, 1),
    "max_new_tokens": ("kvkeep.max_new_tokens", int, 1, 2**31 - 1, None),
}
# Fields that change what transformers generates, with the value that does nothing.
_NOT_CARRIED: dict[str, object] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}


class GenerationDefaults:
    """Only what the checkpoint states. Where it is silent, an API's own defaults hold."""

    def __init__(self, folder: Path, config: Settings) -> None:
        path = folder / "generation_config.json"
        self._settings = settings = Settings.read(path) if path.exists() else config
        self._values = {name: _checked(settings, name) for name in _CARRIED if name in settings}
        if not settings.get("do_sample", bool, True):
            self._values["temperature"] = 0

    def write(self, writer: gguf.GGUFWriter) -> None:
        for name, value in self._values.items():
            key, kind, _, _, neutral = _CARRIED[name]
            if value == neutral:
                continue
            if kind is int:
                writer.add_int32(key, int(value))
            else:
                writer.add_float32(key, value)
        settings = self._settings
        for name, idle in _NOT_CARRIED.items():
            if name in settings and settings.fields[name] != idle:
                print(f"kvkeep does not apply `{name}` of {settings.origin}", file=sys.stderr)


def _checked(settings: Settings, name: str) -> float:
    _, kind, lowest, highest, _ = _CARRIED[name]
    value = settings.get(name, float)
    if not lowest <= value <= highest or kind(value) != value:
        number = "a whole number" if kind is int else "a number"
        raise ModelError(
            f"`{name}` in {settings.origin} is {value:g}, not {number} from {lowest} to {highest}"
        )
    return max(value, 0)  # vLLM's spelling of no top_k is -1.
