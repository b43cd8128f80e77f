"""Converts a source's checkpoint once, and keeps the result."""

import errno
import fnmatch
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from kvkeep._jobs import convert
from kvkeep._jobs.convert import checkpoint, safetensors
from kvkeep._jobs.pull import origins, space, store
from kvkeep._jobs.pull.download import DownloadError
from kvkeep._jobs.pull.sources import Source
from kvkeep.errors import ModelError

# (source, destination, llama.cpp's file type). Raises ModelError.
Quantizer = Callable[[Path, Path, int], None]

FOLDER = "models"
DEFAULT_TYPE = "Q8_0"
_DIRECT_TYPES = ("F32", "F16", "BF16", "Q8_0")
# These go through llama.cpp's quantiser, and take about so many bits a weight. Smaller types need
# an importance matrix.
_QUANTIZED_TYPES = {
    **{"Q6_K": 6.6, "Q5_K_M": 5.8, "Q5_K_S": 5.7, "Q5_1": 6.1, "Q5_0": 5.7},
    **{"Q4_K_M": 5.1, "Q4_K_S": 4.9, "Q4_1": 5.2, "Q4_0": 4.8, "IQ4_NL": 4.8, "IQ4_XS": 4.6},
    **{"Q3_K_L": 4.5, "Q3_K_M": 4.2, "Q3_K_S": 3.9, "Q2_K": 3.5},
}
# Patterns of every file but the weights that the converter reads.
_DESCRIPTION_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "*.safetensors.index.json",
)
_ADAPTER_CONFIG = "adapter_config.json"


def has_checkpoint(files: list[str], *, usual_names: bool) -> bool:
    """config.json may give the weights another name."""
    usual = (safetensors.SINGLE_FILE, safetensors.INDEX_FILE)
    weights = [f for f in files if (f in usual if usual_names else f.endswith(".safetensors"))]
    return bool(weights) and ("config.json" in files or _ADAPTER_CONFIG in files)


def checked_type(suffix: str | None) -> str:
    weight_type = (suffix or DEFAULT_TYPE).upper()
    if weight_type not in (known := (*_DIRECT_TYPES, *_QUANTIZED_TYPES)):
        raise ModelError(f"a checkpoint cannot become {suffix}; choose from {', '.join(known)}")
    return weight_type


def folders(name: str, key: str, home: Path) -> list[Path]:
    """Where each version of the converter puts a source's conversions, the newest first."""
    digests = (store.short_digest(version, key) for version in range(convert.VERSION, 0, -1))
    return [home / FOLDER / f"{Path(name).name}-{digest}" for digest in digests]


def converted(source: Source, weight_type: str, home: Path, quantize: Quantizer) -> Path:
    if _ADAPTER_CONFIG in source.files:
        raise ModelError(
            f"{source.name} has an adapter ({_ADAPTER_CONFIG}), which transformers would apply and "
            "kvkeep cannot; merge it with PEFT's merge_and_unload, and save that to a new folder"
        )
    description = [
        file for kind in _DESCRIPTION_FILES for file in fnmatch.filter(source.files, kind)
    ]
    weights = [file for file in source.files if file.endswith(".safetensors")]
    path, *older = (
        folder / f"{Path(source.name).name}-{weight_type}.gguf"
        for folder in folders(source.name, source.key(description + weights), home)
    )
    if path.exists():
        return path

    try:
        _convert(source, description, path, weight_type, home, quantize)
    except (DownloadError, space.NoRoomError) as error:
        # An upgrade must not stop a server that has no network, or no room for the checkpoint.
        if not (kept := next(filter(Path.exists, older), None)):
            raise
        print(f"Using the conversion of an older kvkeep, for now: {error}", file=sys.stderr)
        return kept
    return path


def _convert(
    source: Source, files: list[str], path: Path, weight_type: str, home: Path, quantize: Quantizer
) -> None:
    """`files` are all but the weights."""
    name, folder = Path(source.name).name, source.fetch(files)
    description = checkpoint.check_description(folder, source.files)
    kept_bytes = _estimate_bytes(description, weight_type)
    weights = source.weights(description.weight_files)
    with store.locked(path), weights.locked():
        if path.exists():  # Whoever held the lock has made it.
            return
        if content := weights.content():
            settings = [(file, store.sha256(folder / file)) for file in files]
            content = store.short_digest(convert.VERSION, path.name, settings, content)
        origin = origins.Origin(source.name, source.commit, content)
        if origins.link_to_twin(path, content, home / FOLDER):
            origins.record(path, origin)
            return

        store.remove_temporary(path)  # What a killed process left would count as used space.
        missing_bytes, is_direct = weights.missing_bytes(), weight_type in _DIRECT_TYPES
        peak_bytes = missing_bytes + kept_bytes + (0 if is_direct else weights.total_bytes())
        space.announce(source.name, home, download=missing_bytes, kept=kept_bytes, peak=peak_bytes)
        weights.fetch()
        model = checkpoint.Checkpoint(folder, weights.paths)
        origins.record(path, origin)
        with store.publishing(path) as partial:
            if is_direct:
                model.write_gguf(partial, name, weight_type)
            else:
                _write_quantized(model, partial, name, weight_type, quantize)
        weights.discard()


def _estimate_bytes(description: checkpoint.Description, weight_type: str) -> int:
    if weight_type in _DIRECT_TYPES:
        return description.size_bytes(weight_type)
    if description.architecture.has_mxfp4_experts:
        raise ModelError(
            f"the checkpoint cannot become {weight_type}: its experts are in MXFP4, and stay so; "
            f"choose the other weights' type from {', '.join(_DIRECT_TYPES)}"
        )
    return int(description.size_bytes("F16") / 16 * _QUANTIZED_TYPES[weight_type])


def _write_quantized(
    model: checkpoint.Checkpoint, path: Path, name: str, weight_type: str, quantize: Quantizer
) -> None:
    with store.scratch(path, store.UNQUANTISED) as exact:
        model.write_gguf(exact, name, model.stored_type)
        try:
            quantize(exact, path, checkpoint.file_type(weight_type))
        except ModelError as error:
            if shutil.disk_usage(path.parent).free < 1 << 20:  # llama.cpp does not say why.
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
            raise
