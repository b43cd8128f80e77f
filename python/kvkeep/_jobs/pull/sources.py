"""The two places that a model's files come from: a folder, and a repository on the hub."""

import json
import sys
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Protocol

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import httpx  # httpx2, from huggingface_hub 2 on.

from kvkeep._jobs.pull import download, store
from kvkeep._jobs.pull.download import Weights
from kvkeep.errors import ModelError

# The hub gets less time to answer when there is a kept copy to fall back on.
_FIRST_TIMEOUT_S = 30
_RECHECK_TIMEOUT_S = 3


class Source(Protocol):
    name: str  # Ends with the model's own name, after a slash.
    commit: str  # Empty for a folder.
    files: list[str]

    def fetch(self, files: list[str]) -> Path:
        """The folder in which these small files now are."""

    def weights(self, files: list[str]) -> Weights:
        """Fetches nothing yet."""

    def key(self, files: list[str]) -> str:
        """Changes whenever one of these files does."""


class Folder:
    def __init__(self, path: Path, home: Path) -> None:
        self._path, self._home = path.resolve(), home
        self.name, self.commit = str(self._path), ""
        entries = [*path.iterdir(), *path.glob("additional_chat_templates/*.jinja")]
        self.files = sorted(str(entry.relative_to(path)) for entry in entries if entry.is_file())

    def fetch(self, files: list[str]) -> Path:
        return self._path

    def weights(self, files: list[str]) -> Weights:
        return Weights(self._path, files)

    def key(self, files: list[str]) -> str:
        return store.content_digest(self._home, [self._path / file for file in files])


class Revision(NamedTuple):
    commit: str
    files: list[str]


def record_name(name: str) -> str:
    return store.short_digest(constants.ENDPOINT, name)


def last_revision(name: str, home: Path) -> Revision | None:
    """The one that `Repository.remember` kept."""
    path = _last_revision_path(name, home)
    if not path.exists():
        return None
    record = json.loads(path.read_bytes())
    return Revision(record["revision"], record["files"])


def remembered_revisions(home: Path) -> dict[Path, tuple[str, Revision]]:
    """By record: a repository's name, and what `Repository.remember` kept."""
    found = {}
    for path in _last_revision_path("", home).parent.glob("*"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads(path.read_bytes())
            revision = Revision(str(record["revision"]), list(map(str, record["files"])))
            if not path.suffix:
                found[path] = (str(record["name"]), revision)
    return found


def write_revision(record: Path, name: str, revision: Revision) -> None:
    fields = {"name": name, "revision": revision.commit, "files": revision.files}
    store.write_text(record, json.dumps(fields))


def _last_revision_path(name: str, home: Path) -> Path:
    return home / "models" / "repositories-v1" / record_name(name)


class Repository:
    """One revision of it. Small files go to huggingface_hub's cache, which other tools share."""

    def __init__(
        self, name: str, home: Path, kept: Revision | None = None, *, update: bool = True
    ) -> None:
        """With `update`, or with none `kept`, it is the newest. If the hub does not give that, it
        is the kept one, or else the last that was remembered."""
        self.name, self._home = name, home
        if update or kept is None:
            kept = self._newest(kept or last_revision(name, home))
        self.revision, self.commit, self.files = kept, kept.commit, kept.files

    def fetch(self, files: list[str]) -> Path:
        for file in files:
            with download.asking_hub(self.name):
                path = Path(hub.hf_hub_download(self.name, file, revision=self.commit))
        return path.parents[file.count("/")].absolute()

    def weights(self, files: list[str]) -> Weights:
        for file in files:
            if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
                raise ModelError(f"{self.name} lists {file!r}, which is not a file within it")
        return download.find_weights(self.name, self.commit, files, self._home)

    def key(self, files: list[str]) -> str:
        return self.commit

    def remember(self) -> None:
        """Makes this the revision to use when the hub is out of reach."""
        if self.revision != last_revision(self.name, self._home):
            write_revision(_last_revision_path(self.name, self._home), self.name, self.revision)

    def _newest(self, kept: Revision | None) -> Revision:
        try:
            timeout_s = _RECHECK_TIMEOUT_S if kept else _FIRST_TIMEOUT_S
            info = hub.model_info(self.name, timeout=timeout_s)
        except (httpx.HTTPError, errors.OfflineModeIsEnabled, ValueError) as error:
            if not kept:
                raise ModelError(download.explain(self.name, error)) from error
            if not isinstance(error, errors.OfflineModeIsEnabled):
                print(f"Using the kept copy: {download.explain(self.name, error)}", file=sys.stderr)
            return kept
        return Revision(str(info.sha), [sibling.rfilename for sibling in info.siblings or []])
