"""Finds the models that have been pulled, from the files themselves.

Earlier releases wrote no `origins`, and left GGUF files in Hugging Face's cache. The names of their
models come from the records of revisions.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from kvkeep._jobs.pull import conversion, download, gguf_files, origins, sources, store
from kvkeep._jobs.pull.gguf_files import GgufModel
from kvkeep._jobs.pull.pins import Pins

_ID_DIGITS = 12


@dataclass(frozen=True)
class Entry:
    source: str  # A repository or a folder. If neither is known, the model's own name.
    commit: str  # Or empty.
    folder: Path
    model: GgufModel  # Its files are within `folder`.
    # As in `pins.Pin`. Empty for a checkpoint that was downloaded and has not been converted.
    pinned_as: str
    lock: Path | None  # What a pull of it locks. None if it is not ours to delete.
    is_superseded: bool = False

    @property
    def name(self) -> str:
        suffix = self.model.weight_type or self.pinned_as
        return f"{self.source}:{suffix}" if suffix else self.source

    @property
    def id(self) -> str:
        return store.short_digest(self.folder.name, self.model.files[0])[:_ID_DIGITS]

    @property
    def paths(self) -> list[Path]:
        return [self.folder / file for file in self.model.files]

    @property
    def key(self) -> tuple[str, str, str]:
        return self.source, self.pinned_as, self.commit

    def existing_files(self) -> list[Path]:
        """With the temporary ones."""
        suffixes = ("", *store.TEMPORARY)
        return [file for p in self.paths for s in suffixes if (file := store.beside(p, s)).exists()]

    def size_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.existing_files())


def entries(home: Path, state: Path) -> list[Entry]:
    pins = [(each.name, pin) for each in Pins.every(state) for pin in each.read()]
    revisions = [(name, pin.revision.commit) for name, pin in pins]
    revisions += sources.remembered_revisions(home).values()
    found = [*_conversions(home, revisions), *_downloads(home)]
    own = {entry.key for entry in found}
    for name, pin in pins:
        commit, models = pin.revision.commit, gguf_files.find_models(pin.revision.files)
        folder = download.shared_folder(name) / "snapshots" / commit
        if (name, pin.model, commit) not in own:
            served = [model for model in models if model.files[0] == pin.model]
            found += [Entry(name, commit, folder, model, pin.model, None) for model in served]
    served_at = {(name, pin.model): pin.revision.commit for name, pin in pins}
    found = [
        replace(entry, is_superseded=served_at.get(entry.key[:2], entry.commit) != entry.commit)
        for entry in found
        if entry.existing_files()
    ]
    return sorted(found, key=lambda entry: (entry.name, entry.is_superseded, entry.id))


def _conversions(home: Path, revisions: list[tuple[str, str]]) -> Iterator[Entry]:
    known = {
        folder: origins.Origin(name, commit, "")
        for name, commit in revisions
        for folder in conversion.folders(name, commit, home)
    }
    files = (home / conversion.FOLDER).glob("*/*-*.gguf*")
    for path in {file.with_name(file.name.rpartition(".gguf")[0] + ".gguf") for file in files}:
        name, _, kind = path.stem.rpartition("-")
        # Anything else here was put here by the user.
        if path.parent.name.rpartition("-")[0] == name:
            origin = origins.read(path) or known.get(path.parent, origins.Origin(name, "", ""))
            model = GgufModel((path.name,), kind)
            yield Entry(origin.name, origin.commit, path.parent, model, kind, path)


def _downloads(home: Path) -> Iterator[Entry]:
    for folder in (home / download.FOLDER).glob("*/"):
        paths = list(origins.recorded(folder))
        unknown = origins.Origin(folder.name.rpartition("-")[0], "", "")
        name, commit, _ = next(filter(None, map(origins.read, paths)), unknown)
        files = [str(path.relative_to(folder)) for path in paths]
        for model in gguf_files.find_models(files):
            yield Entry(name, commit, folder, model, model.files[0], folder)
        if checkpoint := tuple(file for file in files if file.endswith(".safetensors")):
            yield Entry(name, commit, folder, GgufModel(checkpoint, None), "", folder)
