"""Tells the user what a pull will take, and refuses one that the disk cannot hold."""

import shutil
import sys
from pathlib import Path

from kvkeep.errors import ModelError


class NoRoomError(ModelError):
    """Found before anything large was written."""


def format_size(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size_bytes < 1024:
            return f"{size_bytes:.4g} {unit}"
        size_bytes /= 1024
    return f"{size_bytes:.4g} TiB"


def announce(name: str, home: Path, *, download: int, kept: int, peak: int) -> None:
    """In bytes. `peak` is the most that will have been added to the disk at any one time."""
    free = shutil.disk_usage(home).free
    if peak > free:
        raise NoRoomError(
            f"{name} needs about {format_size(peak)} in {home}, of which {format_size(kept)} would "
            f"stay, and {format_size(free)} is free; remove models with `kvkeep rm`, or set "
            "KVKEEP_HOME to a folder on a larger disk"
        )
    fetching = f"{format_size(download)} to download" if download else "nothing to download"
    meanwhile = f" ({format_size(peak)} is needed meanwhile)" if peak > kept else ""
    print(
        f"{name}: {fetching}; about {format_size(kept)} will stay in {home}{meanwhile}",
        file=sys.stderr,
    )
