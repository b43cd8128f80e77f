"""`kvkeep list`. It receives {"home", "state"} and answers {"header", "rows"} or {"error"}."""

import time
from pathlib import Path

from kvkeep._jobs.channel import Channel
from kvkeep._jobs.pull import catalog, job, space

_COMMIT_DIGITS = 7


def _note(entry: catalog.Entry) -> str:
    notes = {
        "unfinished": not entry.pinned_as or not all(map(Path.exists, entry.paths)),
        "superseded": entry.is_superseded,
        "in Hugging Face's cache": not entry.lock or all(map(Path.is_symlink, entry.paths)),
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
