"""Gets a repository's weights, which are the only large files.

They go to kvkeep's own folder, so that what is there is ours to delete, and so that an interrupted
file resumes, which it does not in Hugging Face's cache. Weights that the cache has are used there.
"""

import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import http_get, repo_folder_name
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    httpx,  # httpx2, from huggingface_hub 2 on.
)

from kvkeep._jobs.pull import origins, store
from kvkeep.errors import ModelError

FOLDER = "downloads-v1"
_SHA256 = re.compile(r"[0-9a-f]{64}")


class DownloadError(ModelError):
    """The hub did not give a file."""


def explain(name: str, error: Exception) -> str:
    endpoint = constants.ENDPOINT
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated: ask for access at {endpoint}/{name}, then set HF_TOKEN"
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{name} is neither a path here nor a repository at {endpoint} "
            "(a private one needs HF_TOKEN)"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return (
            f"{endpoint} no longer has the revision of {name} that was served here; "
            "`kvkeep pull` moves to the newest"
        )
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
    reason = str(cause or error).strip().partition("\n")[0]
    return f"cannot get {name} from {endpoint}: {reason}"


def _drop_token_elsewhere(request: httpx.Request) -> None:
    url, endpoint = request.url, httpx.URL(constants.ENDPOINT)
    if url.netloc != endpoint.netloc or url.scheme not in (endpoint.scheme, "https"):
        request.headers.pop("Authorization", None)


@cache
def _keep_token_at_hub() -> None:
    """huggingface_hub takes it along to any port or scheme of the hub's host."""
    usual = hub.get_session()
    hooks = usual.event_hooks | {"request": [*usual.event_hooks["request"], _drop_token_elsewhere]}
    hub.set_client_factory(
        lambda: httpx.Client(event_hooks=hooks, follow_redirects=True, timeout=usual.timeout)
    )


@contextmanager
def asking_hub(name: str) -> Iterator[None]:
    _keep_token_at_hub()
    try:
        yield
    except (httpx.HTTPError, errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        raise DownloadError(explain(name, error)) from error


def shared_folder(name: str) -> Path:
    """A repository's, in Hugging Face's cache."""
    return Path(
        constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model")
    ).absolute()


class Weights:
    """Files that are all on this machine already, and are not ours to delete."""

    def __init__(self, folder: Path, files: list[str]) -> None:
        self.paths = [folder / file for file in files]

    def locked(self) -> AbstractContextManager[None]:
        """Hold it for the other calls, and while the files are read."""
        return nullcontext()

    def content(self) -> str:
        """As in `origins.Origin`, for all the files together."""
        return ""

    def total_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.paths)

    def missing_bytes(self) -> int:
        return 0

    def fetch(self) -> None:
        """Makes `paths` exist."""

    def discard(self) -> None:
        """Deletes what was downloaded."""


class _RemoteFile(NamedTuple):
    name: str
    url: str
    size_bytes: int  # 0 if the hub does not say.
    sha256: str  # Empty if the hub does not say.

    def matches(self, path: Path) -> bool:
        return not self.sha256 or store.sha256(path) == self.sha256


class Download(Weights):
    def __init__(self, name: str, commit: str, files: list[str], home: Path) -> None:
        self._name, self._commit, self._files = name, commit, files
        key = store.short_digest(constants.ENDPOINT, name, commit)
        self._folder = home / FOLDER / f"{Path(name).name}-{key}"
        super().__init__(self._folder, files)

    def locked(self) -> AbstractContextManager[None]:
        return store.locked(self._folder)

    def content(self) -> str:
        hashes = [remote.sha256 for remote in self._remote.values()]
        return store.short_digest(hashes) if all(hashes) else ""

    def total_bytes(self) -> int:
        return sum(remote.size_bytes for remote in self._remote.values())

    def missing_bytes(self) -> int:
        """It first links to those that are elsewhere on this machine."""
        return sum(
            max(remote.size_bytes - _size_bytes(store.beside(path, store.PARTIAL)), 0)
            for path, remote in self._remote.items()
            if not path.exists() and not self._link(path, remote)
        )

    def fetch(self) -> None:
        for path, remote in self._remote.items():
            self._record(path, remote)
        for path, remote in self._remote.items():
            if not path.exists():
                with asking_hub(self._name):
                    self._download(path, remote)

    def discard(self) -> None:
        origins.remove(self.paths, self._folder)

    @cached_property
    def _remote(self) -> dict[Path, _RemoteFile]:
        return dict(zip(self.paths, map(self._ask, self._files), strict=True))

    def _ask(self, file: str) -> _RemoteFile:
        url = hub.hf_hub_url(self._name, file, revision=self._commit)
        with asking_hub(self._name):
            metadata = hub.get_hf_file_metadata(url)
        etag = metadata.etag or ""
        return _RemoteFile(file, url, metadata.size or 0, etag if _SHA256.fullmatch(etag) else "")

    def _record(self, path: Path, remote: _RemoteFile) -> None:
        origins.record(path, origins.Origin(self._name, self._commit, remote.sha256))

    def _link(self, path: Path, remote: _RemoteFile) -> bool:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # A link to a file that has since been deleted.
        shared = shared_folder(self._name)
        places = [
            shared / "snapshots" / self._commit / remote.name,
            shared / "blobs" / remote.sha256,
        ]
        if (found := next(filter(Path.is_file, places), None)) and remote.matches(found):
            path.symlink_to(found)
        elif not origins.link_to_twin(path, remote.sha256, self._folder.parent):
            return False
        self._record(path, remote)
        return True

    def _download(self, path: Path, remote: _RemoteFile) -> None:
        partial = store.beside(path, store.PARTIAL)
        for _ in range(2):
            if remote.size_bytes > constants.MAX_HTTP_DOWNLOAD_SIZE:
                self._download_through_xet(remote, partial)
            else:
                _get(partial, remote)
            if remote.matches(partial):
                store.publish(partial, path)
                return
            partial.unlink()
        raise DownloadError(
            f"cannot get {self._name} from {constants.ENDPOINT}: {remote.name} came twice with "
            "another SHA-256 than the hub lists, and was deleted"
        )

    def _download_through_xet(self, remote: _RemoteFile, partial: Path) -> None:
        """The hub gives its largest files in no other way, and these do not resume."""
        folder = store.beside(partial, store.XET)
        try:
            arrived = hub.hf_hub_download(
                self._name, remote.name, revision=self._commit, local_dir=folder
            )
            Path(arrived).replace(partial)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def find_weights(name: str, commit: str, files: list[str], home: Path) -> Weights:
    cached = Weights(shared_folder(name) / "snapshots" / commit, files)
    download = Download(name, commit, files, home)
    is_cached = all(map(Path.exists, cached.paths)) and not download.paths[0].exists()
    return cached if is_cached else download


def _get(partial: Path, remote: _RemoteFile) -> None:
    resumes = _size_bytes(partial) <= remote.size_bytes
    with partial.open("ab" if resumes else "wb") as file:
        http_get(
            remote.url,
            file,
            resume_size=file.tell(),
            headers=build_hf_headers() | {"Accept-Encoding": "identity"},
            expected_size=remote.size_bytes or None,
            displayed_filename=remote.name,
        )


def _size_bytes(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
