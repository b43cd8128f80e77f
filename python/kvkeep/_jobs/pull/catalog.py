"""Finds the models that have been pulled, from the files themselves.

Earlier releases wrote no `origins`, and left GGUF files in Hugging Face's cache. The names of their
models come from the records of revisions: pins or, before those, one for each repository.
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
    remembered = list(sources.remembered_revisions(home).values())
    revisions = [*remembered, *((name, pin.revision) for name, pin in pins)]
    commits = {(name, revision.commit) for name, revision in revisions}
    for name in {name for name, _ in commits}:
        commits |= {(name, old.name) for old in download.shared_folder(name).glob("snapshots/*")}
    conversions = list(_conversions(home, commits))
    found = [*conversions, *_downloads(home)]

    # A repository's one record does not say which of its models were served.
    shared = {entry for name, revision in remembered for entry in _in_shared_cache(name, revision)}
    for name, pin in pins:
        shared |= {e for e in _in_shared_cache(name, pin.revision) if e.pinned_as == pin.model}
    own = {entry.key for entry in found}
    found += [entry for entry in shared if entry.key not in own]

    last = {name: revision.commit for name, revision in remembered}
    pinned = {(name, pin.model): pin.revision.commit for name, pin in pins}
    redone = _redone(conversions, home)

    def is_superseded(entry: Entry) -> bool:
        unpinned = last.get(entry.source, entry.commit) if entry.pinned_as else entry.commit
        return entry in redone or pinned.get(entry.key[:2], unpinned) != entry.commit

    found = [replace(e, is_superseded=is_superseded(e)) for e in found if e.existing_files()]
    return sorted(found, key=lambda entry: (entry.name, entry.is_superseded, entry.id))


def _in_shared_cache(name: str, revision: sources.Revision) -> Iterator[Entry]:
    folder = download.shared_folder(name) / "snapshots" / revision.commit
    for model in gguf_files.find_models(revision.files):
        yield Entry(name, revision.commit, folder, model, model.files[0], None)


def _redone(conversions: list[Entry], home: Path) -> set[Entry]:
    """Those that have been made again: by a newer converter, or from a folder that changed."""

    def recency(entry: Entry) -> tuple[bool, int]:
        is_current = entry.folder == conversion.folders(entry.source, entry.commit, home)[0]
        return is_current, entry.paths[0].lstat().st_mtime_ns

    # Those whose source is not known may share a name and nothing else.
    whole = [entry for entry in conversions if "/" in entry.source and entry.paths[0].exists()]
    latest = {entry.key: entry for entry in sorted(whole, key=recency)}
    return set(whole) - set(latest.values())


def _conversions(home: Path, commits: set[tuple[str, str]]) -> Iterator[Entry]:
    known = {
        folder: origins.Origin(name, commit, "")
        for name, commit in sorted(commits)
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
