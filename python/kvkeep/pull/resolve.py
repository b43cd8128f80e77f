"""Reads a model's name, and decides between a ready GGUF and a conversion."""

import re
from pathlib import Path

from kvkeep.errors import ModelError
from kvkeep.pull import conversion, gguf_files
from kvkeep.pull.conversion import Quantizer
from kvkeep.pull.sources import Folder, Repository, Source

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def is_hub_name(name: str) -> bool:
    return _REPOSITORY.fullmatch(name) is not None


def pull(name: str, home: Path, quantize: Quantizer) -> Path:
    """`name` is a folder or `owner/name`, and may end in `:TYPE`. A folder wins over the hub."""
    location, suffix = name, None
    if ":" in name and not Path(name).expanduser().exists():
        location, _, suffix = name.rpartition(":")
        suffix = suffix or None
    path = Path(location).expanduser()
    if location and path.is_dir():
        return _pull_from(Folder(path, home), suffix, home, quantize)
    if path.is_file():
        raise ModelError(f"{location} is a file; a type suffix goes after a folder or a hub name")
    if not is_hub_name(location):
        raise ModelError(f"{name} is not a file, a folder, or a hub name of the form owner/name")
    repository = Repository(location, home)
    result = _pull_from(repository, suffix, home, quantize)
    repository.remember()
    return result


def _pull_from(source: Source, suffix: str | None, home: Path, quantize: Quantizer) -> Path:
    models = gguf_files.find_models(source.files)
    # A checkpoint is converted unless the very file that was asked for lies ready beside it.
    is_ready = gguf_files.matching(models, suffix or conversion.DEFAULT_TYPE)
    if conversion.has_checkpoint(source) and not is_ready:
        return conversion.converted(source, suffix, home, quantize)
    if not models:
        raise ModelError(
            f"{source.name} has neither a GGUF model nor config.json with model.safetensors"
        )
    files = list(gguf_files.choose(source.name, source.files, suffix).files)
    return source.fetch(files) / files[0]
