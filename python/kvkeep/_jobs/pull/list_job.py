"""`kvkeep list`. It receives {"home", "state"} and answers {"header", "rows"} or {"error"}."""

import time
from pathlib import Path

from kvkeep._jobs.channel import Channel
from kvkeep._jobs.pull import catalog, job, origins, space

_COMMIT_DIGITS = 7


def _note(entry: catalog.Entry) -> str:
    links = [path for path in entry.paths if path.is_symlink()]
    twins = [link for link in links if origins.read(link.resolve())]
    notes = {
        "unfinished": not entry.pinned_as or not all(map(Path.exists, entry.paths)),
        "superseded": entry.is_superseded,
        "shared": twins or (entry.lock and origins.lent(entry.paths, entry.folder.parent)),
        "in Hugging Face's cache": not entry.lock or (links == entry.paths and not twins),
    }
    return ", ".join(note for note, applies in notes.items() if applies)


def _row(entry: catalog.Entry) -> list[str]:
    modified = max(file.stat().st_mtime for file in entry.existing_files())
    return [
        entry.name,
        entry.id,
        entry.commit[:_COMMIT_DIGITS],
        space.format_size(entry.size_bytes()),
        time.strftime("%Y-%m-%d", time.localtime(modified)),
        _note(entry),
    ]


def _list(_channel: Channel, home: Path, state: Path) -> job.Reply:
    rows = list(map(_row, catalog.entries(home, state)))
    return {"header": ["Name", "ID", "Revision", "Size", "Pulled", "Note"], "rows": rows}


def main() -> None:
    job.run(_list)
