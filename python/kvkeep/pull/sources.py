"""The two places that a model's files come from: a folder, and a repository on the hub."""

import json
import sys
from pathlib import Path
from typing import Protocol

import httpx
import huggingface_hub as hub
from huggingface_hub import constants, errors

from kvkeep.errors import ModelError
from kvkeep.pull import store

# The hub gets less time to answer when there is a kept copy to fall back on.
_FIRST_TIMEOUT_S = 30
_RECHECK_TIMEOUT_S = 3


class Source(Protocol):
    name: str  # Ends with the model's own name, after a slash.
    files: list[str]

    def fetch(self, files: list[str]) -> Path:
        """The folder in which these files now are."""

    def key(self, files: list[str]) -> str:
        """Changes whenever one of these files does."""


class Folder:
    def __init__(self, path: Path, home: Path) -> None:
        self._path, self._home = path.resolve(), home
        self.name = str(self._path)
        entries = [*path.iterdir(), *path.glob("additional_chat_templates/*.jinja")]
        self.files = sorted(str(entry.relative_to(path)) for entry in entries if entry.is_file())

    def fetch(self, files: list[str]) -> Path:
        return self._path

    def key(self, files: list[str]) -> str:
        return store.content_digest(self._home, [self._path / file for file in files])


class Repository:
    """The newest revision or, if the hub does not give one, the last that was pulled. Downloads go
    to huggingface_hub's cache, which other tools share."""

    def __init__(self, name: str, home: Path) -> None:
        self.name = name
        record_name = store.short_digest(constants.ENDPOINT, name)
        self._record = home / "models" / "repositories-v1" / record_name
        self._kept = json.loads(self._record.read_text()) if self._record.exists() else None
        try:
            timeout_s = _RECHECK_TIMEOUT_S if self._kept else _FIRST_TIMEOUT_S
            info = hub.model_info(name, timeout=timeout_s)
            self._revision = str(info.sha)
            self.files = [sibling.rfilename for sibling in info.siblings or []]
        except (httpx.HTTPError, errors.OfflineModeIsEnabled, ValueError) as error:
            if not self._kept:
                raise self._explain(error) from error
            if not isinstance(error, errors.OfflineModeIsEnabled):
                print(f"Using the kept copy: {self._explain(error)}", file=sys.stderr)
            self._revision, self.files = self._kept["revision"], self._kept["files"]

    def fetch(self, files: list[str]) -> Path:
        for file in files:
            try:
                path = Path(hub.hf_hub_download(self.name, file, revision=self._revision))
            except (httpx.HTTPError, errors.LocalEntryNotFoundError) as error:
                raise self._explain(error) from error
        return path.parents[file.count("/")].absolute()

    def key(self, files: list[str]) -> str:
        return self._revision

    def remember(self) -> None:
        """Makes this the revision to use when the hub is out of reach."""
        record = {"name": self.name, "revision": self._revision, "files": self.files}
        if record != self._kept:
            store.write_text(self._record, json.dumps(record))

    def _explain(self, error: Exception) -> ModelError:
        endpoint = constants.ENDPOINT
        if isinstance(error, errors.GatedRepoError):
            return ModelError(
                f"{self.name} is gated: ask for access at {endpoint}/{self.name}, then set HF_TOKEN"
            )
        if isinstance(error, errors.RepositoryNotFoundError):
            return ModelError(
                f"{self.name} is neither a path here nor a repository at {endpoint} "
                "(a private one needs HF_TOKEN)"
            )
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        reason = str(cause or error).strip().partition("\n")[0]
        return ModelError(f"cannot get {self.name} from {endpoint}: {reason}")
