"""Fetches what describes a repository's model, for `kvkeep plan` (src/tools/plan/find_spec.h).

It receives {"name", "home", "state"} and answers {"path"} or {"error"}.
"""

from contextlib import suppress
from pathlib import Path

from kvkeep._jobs.channel import Channel
from kvkeep._jobs.pull import job, resolve
from kvkeep._jobs.pull.sources import Repository
from kvkeep.errors import ModelError

_CONFIG = "config.json"
# The program looks for these beside the config (src/lib/plan/config.h and checkpoint.h).
_QUANTISATION = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_INDEX = "model.safetensors.index.json"


def _fetch_config(_channel: Channel, home: Path, state: Path, *, name: str) -> job.Reply:
    if not resolve.is_hub_name(name):
        raise ModelError(f"{name} is not a file, a folder, or a hub name of the form owner/name")
    # A plan is of the revision that is served, if one is, and pins none.
    served = resolve.kept_revision(name, None, home, state)
    repository = Repository(name, home / "configs", served, update=False)
    if _CONFIG not in repository.files:
        raise ModelError(
            f"{name} has no {_CONFIG}; name the model that it was made from, or a GGUF file here"
        )
    folder = repository.fetch([_CONFIG, *(f for f in _QUANTISATION if f in repository.files)])
    if _INDEX in repository.files:
        with suppress(ModelError):  # The weights are then counted from the config.
            repository.fetch([_INDEX])
    repository.remember()
    return {"path": str(folder / _CONFIG)}


def main() -> None:
    job.run(_fetch_config)
