"""Fetches only the config.json of a repository, for `kvkeep plan` (src/cli/find_spec.h).

It receives {"name", "home"} and answers {"path"} or {"error"}.
"""

from pathlib import Path

from kvkeep.channel import Channel
from kvkeep.errors import ModelError
from kvkeep.pull import job, resolve
from kvkeep.pull.sources import Repository

_CONFIG = "config.json"


def _fetch_config(name: str, home: Path, _channel: Channel) -> Path:
    if not resolve.is_hub_name(name):
        raise ModelError(f"{name} is not a file, a folder, or a hub name of the form owner/name")
    # The record of `pull` must go on naming a revision whose weights are here.
    repository = Repository(name, home / "configs")
    if _CONFIG not in repository.files:
        raise ModelError(
            f"{name} has no {_CONFIG}; name the model that it was made from, or a GGUF file here"
        )
    folder = repository.fetch([_CONFIG])
    repository.remember()
    return folder / _CONFIG


def main() -> None:
    job.run(_fetch_config)
