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


def _delete(entry: Entry) -> str:
    if not entry.lock:
        return f"Removed {entry.name} from the list"
    with store.locked(entry.lock):
        size = format_size(entry.size_bytes())
        store.remove(entry.paths, origins.SUFFIX, up_to=entry.folder)
    return f"Removed {entry.name} ({size})"


def _forget_revisions(gone: list[Entry], left: list[Entry], home: Path, state: Path) -> None:
    """So that a model which is used again starts at the newest revision."""
    keys = {entry.key for entry in gone} - {entry.key for entry in left}
    for pins in Pins.every(state):
        for pin in pins.read():
            if (pins.name, pin.model, pin.revision.commit) in keys:
                pins.forget(pin)
    names = {entry.source for entry in gone} - {entry.source for entry in left}
    for record, (name, _) in sources.remembered_revisions(home).items():
        if name in names:
            record.unlink()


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
    lines = list(map(_delete, gone))
    _forget_revisions(gone, [entry for entry in entries if entry not in gone], home, state)
    for name in sorted(filter(resolve.is_hub_name, {entry.source for entry in gone})):
        lines += _describe_shared(name)
    return {"lines": lines}


def main() -> None:
    job.run(_remove)
