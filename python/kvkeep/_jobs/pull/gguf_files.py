"""Chooses a model among the GGUF files of a repository or folder, by their names."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from kvkeep.errors import ModelError

# Without a suffix, the first of these that exists. Q8_0 is close to exact, and has a tuned kernel.
_PREFERRED_TYPES = ("Q8_0", "Q4_K_M")

# Matches whole words and as much as it can, so Q4_K_M is never taken for Q4_K, nor BF16 for F16.
_TYPE = re.compile(
    r"(?<![A-Z0-9])(?:[IT]?Q\d(?:_(?:\d|K|XXS|XS|XL|NL|S|M|L))*|BF16|FP?16|FP?32|MXFP4(?:_MOE)?)"
    r"(?![A-Z0-9])"
)
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
# GGUF files that go with a model: vision encoders and quantisation statistics.
_COMPANION = re.compile(r"mmproj|imatrix\.gguf$", re.IGNORECASE)


@dataclass(frozen=True)
class GgufModel:
    files: tuple[str, ...]  # Every part, in order. llama.cpp is given the first.
    weight_type: str | None


def find_models(files: Iterable[str]) -> list[GgufModel]:
    models = set()
    for file in files:
        if not file.lower().endswith(".gguf") or _COMPANION.search(PurePosixPath(file).name):
            continue
        parts: tuple[str, ...] = (file,)
        if part := _PART.fullmatch(file):
            stem, count, extension = part.groups()
            parts = tuple(f"{stem}-{i + 1:05}-of-{count}{extension}" for i in range(int(count)))
        types = _TYPE.findall(file.upper())
        if parts:
            models.add(GgufModel(parts, _canonical(types[-1]) if types else None))
    return sorted(models, key=lambda model: model.files)


def matching(models: list[GgufModel], suffix: str | None) -> list[GgufModel]:
    """The models that a suffix names, be it a type or a file; with none, the default ones."""
    if suffix is None:
        preferred = (matching(models, weight_type) for weight_type in _PREFERRED_TYPES)
        return next(filter(None, preferred), models)
    return [
        model
        for model in models
        if model.weight_type == _canonical(suffix) or model.files[0].lower() == suffix.lower()
    ]


def choose(name: str, files: list[str], suffix: str | None) -> GgufModel:
    models = find_models(files)
    match matching(models, suffix):
        case []:
            raise ModelError(f"{name} has no {suffix}; it has {_suffixes(models)}")
        case [model]:
            if missing := set(model.files).difference(files):
                raise ModelError(f"{name} lacks {min(missing)}, a part of the model")
            return model
        case several:
            raise ModelError(f"{name} has several models; add a suffix: {_suffixes(several)}")


def _canonical(weight_type: str) -> str:
    return weight_type.upper().removeprefix("UD-").replace("FP16", "F16").replace("FP32", "F32")


def _suffixes(models: list[GgufModel]) -> str:
    """For each model, the shortest suffix that names it alone."""
    types = [model.weight_type for model in models]
    return ", ".join(
        kind if kind and types.count(kind) == 1 else model.files[0]
        for model, kind in zip(models, types, strict=True)
    )
