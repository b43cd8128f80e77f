"""`kvkeep rm`. It receives {"names", "home", "state"} and answers {"lines"} or {"error"}."""

from pathlib import Path

from kvkeep._jobs.channel import Channel
from kvkeep._jobs.pull import catalog, download, gguf_files, job, origins, resolve, sources, store
from kvkeep._jobs.pull.catalog import Entry
from kvkeep._jobs.pull.pins import Pins
from kvkeep._jobs.pull.space import format_size
from kvkeep.errors import ModelError


def _select(name: str, entries: list[Entry]) -> list[Entry]:
    """An ID or a file is one entry. A name is every revision of one model, and what is unfinished
    of its checkpoint."""
    file = Path(name).expanduser().absolute()
    if exact := [entry for entry in entries if name == entry.id or file == entry.paths[0]]:
        return exact
    location, suffix = resolve.split_suffix(name)
    spellings = (location, str(Path(location).expanduser().resolve()))
    found = [
        entry
        for entry in entries
        if entry.source in spellings
        and (not entry.pinned_as or gguf_files.matching([entry.model], suffix))
    ]
    if not found:
        raise ModelError(f"no model {name} has been pulled; `kvkeep list` shows those that have")
    if len({entry.pinned_as for entry in found} - {""}) > 1:
        choices = ", ".join(f"{entry.name} ({entry.id})" for entry in found)
        raise ModelError(f"{name} could be several models; give names or IDs from: {choices}")
    return found


def _delete(entries: list[Entry]) -> list[str]:
    """Links go first, as a file stays while one points at it."""
    ours = [(entry, entry.lock) for entry in entries if entry.lock]
    sizes = {entry: format_size(entry.size_bytes()) for entry in entries}
    for entry, lock in ours:
        with store.locked(lock):
            origins.remove([path for path in entry.paths if path.is_symlink()], entry.folder)
    lines = [f"Removed {entry.name} from the list" for entry in entries if not entry.lock]
    for entry, lock in ours:
        with store.locked(lock):
            kept = origins.remove(entry.paths, entry.folder)
        size = format_size(sum(path.stat().st_size for path in kept))
        lines.append(
            f"Kept {size} of {entry.name} ({entry.id}), which another row of `kvkeep list` shares"
            if kept
            else f"Removed {entry.name} ({sizes[entry]})"
        )
    return lines


def _forget_revisions(gone: list[Entry], left: list[Entry], home: Path, state: Path) -> None:
    """So that a model which is used again starts at the newest revision."""
    keys = {entry.key for entry in gone} - {entry.key for entry in left}
    for pins in Pins.every(state):
        for pin in pins.read():
            if (pins.name, pin.model, pin.revision.commit) in keys:
                pins.forget(pin)
    names = {entry.source for entry in gone} - {entry.source for entry in left}
    for record, (name, (commit, files)) in sources.remembered_revisions(home).items():
        models = [e.model for e in gone if e.pinned_as and (e.source, e.commit) == (name, commit)]
        rest = [file for file in files if not any(file in model.files for model in models)]
        if name in names:
            record.unlink()
        elif rest != files:  # Its other models stay at this revision.
            sources.write_revision(record, name, sources.Revision(commit, rest))


def _describe_shared(name: str) -> list[str]:
    """Nothing tells whether an earlier release downloaded these, or the user did."""
    files = download.shared_folder(name).glob("snapshots/*/**/*")
    weights = {f.resolve() for f in files if f.suffix in (".gguf", ".safetensors") and f.exists()}
    size = format_size(sum(file.stat().st_size for file in weights))
    line = (
        f"Hugging Face's cache keeps {size} of {name}, which other programs may use. "
        f"To delete that: hf cache rm model/{name}"
    )
    return [line] if weights else []


def _remove(_channel: Channel, home: Path, state: Path, *, names: list[str]) -> job.Reply:
    entries = catalog.entries(home, state)
    gone = list(dict.fromkeys(entry for name in names for entry in _select(name, entries)))
    lines = _delete(gone)
    _forget_revisions(gone, [entry for entry in entries if entry not in gone], home, state)
    for name in sorted(filter(resolve.is_hub_name, {entry.source for entry in gone})):
        lines += _describe_shared(name)
    return {"lines": lines}


def main() -> None:
    job.run(_remove)
