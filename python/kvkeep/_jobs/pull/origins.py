"""The record beside each download and conversion, of where it came from.

It is written first, so that an unfinished file has one too.
"""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kvkeep._jobs.pull import store

SUFFIX = ".origin-v1"


class Origin(NamedTuple):
    name: str  # Of a repository, or a folder's path.
    commit: str  # Empty for a folder.
    content: str  # Files that agree in it have the same bytes. Empty if that is not known.


def record(path: Path, origin: Origin) -> None:
    """The lock that guards `path` must be held."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with store.publishing(store.beside(path, SUFFIX)) as partial:
        partial.write_text(json.dumps(origin._asdict()))


def read(path: Path) -> Origin | None:
    """None for a file of an earlier release, or a damaged record."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        fields = json.loads(store.beside(path, SUFFIX).read_bytes())
        return Origin(*(str(fields[name]) for name in Origin._fields))
    return None


def recorded(folder: Path) -> Iterator[Path]:
    """The files below `folder` that have a record, whether they are there yet or not."""
    return (path.with_suffix("") for path in sorted(folder.rglob(f"*{SUFFIX}")))


def link_to_twin(path: Path, content: str, folder: Path) -> bool:
    """Points `path` at a file below `folder` with this content, if there is one. Most new
    revisions change only a README, and so cost nothing.

    Making or deleting a hard link would move the file's change time, which a server takes for a
    change of the model.
    """
    for other in recorded(folder) if content else ():
        is_whole = other.exists() and not other.is_symlink()
        if is_whole and (origin := read(other)) and origin.content == content:
            with suppress(OSError):  # The file system has no links.
                path.unlink(missing_ok=True)  # A link to a file that has since been deleted.
                path.symlink_to(os.path.relpath(other.resolve(), path.parent.resolve()))
                return True
    return False


def lent(paths: list[Path], folder: Path) -> list[Path]:
    """Those of `paths` that a twin below `folder` points at."""
    targets = {other.resolve() for other in recorded(folder) if other.is_symlink()}
    return [p for p in paths if p.exists() and not p.is_symlink() and p.resolve() in targets]


def remove(paths: list[Path], folder: Path) -> list[Path]:
    """Deletes files of one revision's `folder`, whose lock must be held. Returns those that stay,
    as another revision uses them."""
    kept = lent(paths, folder.parent)
    store.remove([path for path in paths if path not in kept], SUFFIX, up_to=folder)
    return kept
