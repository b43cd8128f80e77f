"""Reads a model's name, and decides between a ready GGUF and a conversion."""

import re
from functools import partial
from pathlib import Path

from kvkeep._jobs.pull import conversion, gguf_files, space
from kvkeep._jobs.pull.conversion import Quantizer
from kvkeep._jobs.pull.gguf_files import GgufModel
from kvkeep._jobs.pull.pins import Pins
from kvkeep._jobs.pull.sources import Folder, Repository, Revision, Source, last_revision
from kvkeep.errors import ModelError

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def is_hub_name(name: str) -> bool:
    return _REPOSITORY.fullmatch(name) is not None


def split_suffix(name: str) -> tuple[str, str | None]:
    if ":" not in name or Path(name).expanduser().exists():
        return name, None
    location, _, suffix = name.rpartition(":")
    return location, suffix or None


def pull(name: str, home: Path, quantize: Quantizer, *, state: Path, update: bool) -> Path:
    """`name` is a folder or `owner/name`, and may end in `:TYPE`. A folder wins over the hub.
    Without `update`, a repository's model stays at the revision that it had the last time."""
    location, suffix = split_suffix(name)
    path = Path(location).expanduser()
    if location and path.is_dir():
        return _pull_from(Folder(path, home), suffix, home, quantize)
    if path.is_file():
        raise ModelError(f"{location} is a file; a type suffix goes after a folder or a hub name")
    if not is_hub_name(location):
        raise ModelError(f"{name} is not a file, a folder, or a hub name of the form owner/name")
    kept = kept_revision(location, suffix, home, state)
    repository = Repository(location, home, kept, update=update)
    result = _pull_from(repository, suffix, home, quantize)
    Pins(location, state).move(partial(_model_name, suffix), repository.revision)
    return result


def kept_revision(repository: str, suffix: str | None, home: Path, state: Path) -> Revision | None:
    """That which a start would serve without asking the hub."""
    if pinned := Pins(repository, state).find(partial(_model_name, suffix)):
        return pinned
    # Before there were pins, one revision was kept for all of a repository's models.
    last = last_revision(repository, home)
    return last if last and _model_name(suffix, last.files) else None


def _pull_from(source: Source, suffix: str | None, home: Path, quantize: Quantizer) -> Path:
    model = _choose(source.name, source.files, suffix)
    if isinstance(model, str):
        return conversion.converted(source, model, home, quantize)
    weights = source.weights(list(model.files))
    if not all(map(Path.exists, weights.paths)):  # A start needs no right to write.
        with weights.locked():
            if missing := weights.missing_bytes():
                kept = weights.total_bytes()
                space.announce(source.name, home, download=missing, kept=kept, peak=missing)
            weights.fetch()
    return weights.paths[0]


def _choose(name: str, files: list[str], suffix: str | None) -> GgufModel | str:
    """A ready model, or the type to convert the checkpoint to."""
    models = gguf_files.find_models(files)
    # A checkpoint is converted unless the very file that was asked for lies ready beside it.
    is_ready = gguf_files.matching(models, suffix or conversion.DEFAULT_TYPE)
    if conversion.has_checkpoint(files, usual_names=bool(models)) and not is_ready:
        return conversion.checked_type(suffix)
    if not models:
        raise ModelError(f"{name} has neither a GGUF model nor config.json with model.safetensors")
    return gguf_files.choose(name, files, suffix)


def _model_name(suffix: str | None, files: list[str]) -> str | None:
    """The same for every suffix that means one model."""
    try:
        model = _choose("", files, suffix)
    except ModelError:
        return None
    return model if isinstance(model, str) else model.files[0]
