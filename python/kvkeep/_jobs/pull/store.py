"""Files kept under kvkeep's home. A file that exists there under its final name is whole."""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout


def short_digest(*fields: object) -> str:
    return hashlib.sha256(repr(fields).encode()).hexdigest()[:24]


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keeps other processes from making `path`. The lock ends with its holder, even if killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(path.name + ".lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        print(f"Waiting for another process that is making {path.name}", file=sys.stderr)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def scratch(path: Path, purpose: str) -> Iterator[Path]:
    """A temporary file beside `path`, whose lock must be held. The name is always the same, so
    what a killed process left behind is replaced and does not pile up."""
    temporary = path.with_name(f"{path.name}.{purpose}")
    try:
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """A temporary file that becomes `path`, whose lock must be held, if the block succeeds."""
    with scratch(path, "partial") as partial:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)


def write_text(path: Path, text: str) -> None:
    with locked(path), publishing(path) as partial:
        partial.write_text(text)


def content_digest(home: Path, files: list[Path]) -> str:
    """A digest of the files' names and bytes. It is remembered by inode, size and change time, so
    that a large checkpoint is read once."""
    stats = [(file.name, file.stat()) for file in files]
    stamp = short_digest([(n, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for n, s in stats])
    memo = home / "models" / "folders-v1" / stamp
    if not memo.exists():
        digests = []
        for path in files:
            with path.open("rb") as file:
                digests.append((path.name, hashlib.file_digest(file, "sha256").hexdigest()))
        write_text(memo, short_digest(digests))
    return memo.read_text()
