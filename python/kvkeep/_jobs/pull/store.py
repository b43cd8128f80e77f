"""Files kept under kvkeep's home. A file that exists there under its final name is whole."""

import hashlib
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

# What is added to a file's name, for the temporary files that it is made through.
PARTIAL, UNQUANTISED, XET = ".partial", ".exact", ".xet"
TEMPORARY = (PARTIAL, PARTIAL + UNQUANTISED, PARTIAL + XET)
_LOCK = ".lock"


def beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def short_digest(*fields: object) -> str:
    return hashlib.sha256(repr(fields).encode()).hexdigest()[:24]


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keeps other processes from making `path`. The lock ends with its holder, even if killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(beside(path, _LOCK))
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
def scratch(path: Path, suffix: str) -> Iterator[Path]:
    """A temporary file beside `path`, whose lock must be held. The name is always the same, so
    what a killed process left behind is replaced and does not pile up."""
    temporary = beside(path, suffix)
    try:
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """A temporary file that becomes `path`, whose lock must be held, if the block succeeds."""
    with scratch(path, PARTIAL) as partial:
        yield partial
        publish(partial, path)


def publish(partial: Path, path: Path) -> None:
    with partial.open("rb") as file:
        os.fsync(file.fileno())
    partial.replace(path)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_temporary(path: Path) -> None:
    for suffix in TEMPORARY:
        _delete(beside(path, suffix))


def remove(paths: Iterable[Path], record_suffix: str, *, up_to: Path) -> None:
    """Deletes files, whose lock must be held, with all that is beside them, and then the folders
    that are left empty, as far as `up_to`. It follows no link."""
    for path in paths:
        remove_temporary(path)
        for suffix in ("", record_suffix, _LOCK):
            beside(path, suffix).unlink(missing_ok=True)
        for folder in path.parents:
            if folder.is_relative_to(up_to):
                with suppress(OSError):
                    folder.rmdir()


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
        write_text(memo, short_digest([(path.name, sha256(path)) for path in files]))
    return memo.read_text()
