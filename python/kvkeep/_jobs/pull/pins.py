"""The revision that each model of a repository stays at until `kvkeep pull` moves it.

A repository has a model for each weight type. They move apart, so that a pull of one never makes
the next start of another download anything. The hub cannot say which revision was served, so the
record is in the state folder, which outlasts the cache.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from kvkeep._jobs.pull import store
from kvkeep._jobs.pull.sources import Revision, record_name
from kvkeep.errors import ModelError

_FOLDER = "revisions-v1"

# Which model the user's name means among a revision's files, if any.
Chooser = Callable[[list[str]], str | None]


class Pin(NamedTuple):
    model: str  # A GGUF model's first file, or the type of a conversion.
    revision: Revision


class Pins:
    def __init__(self, name: str, state: Path) -> None:
        self.name = name
        self._path = state / _FOLDER / record_name(name)

    @classmethod
    def every(cls, state: Path) -> list[Self]:
        """Of every repository and hub, but for damaged records."""
        found = []
        for path in sorted((state / _FOLDER).glob("*")):
            with suppress(OSError, ValueError, KeyError, TypeError, ModelError):
                pins = cls(str(json.loads(path.read_bytes())["name"]), state)
                pins._path = path
                if not path.suffix and pins.read():
                    found.append(pins)
        return found

    def find(self, choose: Chooser) -> Revision | None:
        """That of the model itself or, for one that is new here, of the latest that has it."""
        pins = self.read()
        own = [pin for pin in pins if choose(pin.revision.files) == pin.model]
        others = [pin for pin in reversed(pins) if choose(pin.revision.files)]
        return next((pin.revision for pin in own + others), None)

    def move(self, choose: Chooser, revision: Revision) -> None:
        pin = Pin(str(choose(revision.files)), revision)
        if pin in self.read():  # A start needs no right to write.
            return
        self._rewrite(lambda old: old.model not in (pin.model, choose(old.revision.files)), pin)

    def forget(self, pin: Pin) -> None:
        self._rewrite(lambda old: old != pin)

    def _rewrite(self, keeps: Callable[[Pin], bool], *added: Pin) -> None:
        with store.locked(self._path), store.publishing(self._path) as partial:
            pins = [*filter(keeps, self.read()), *added]
            models = [{"model": one.model, **one.revision._asdict()} for one in pins]
            partial.write_text(json.dumps({"name": self.name, "models": models}))

    def read(self) -> list[Pin]:
        if not self._path.exists():
            return []
        try:
            models = json.loads(self._path.read_bytes())["models"]
            return [Pin(one["model"], Revision(one["commit"], one["files"])) for one in models]
        except (ValueError, KeyError, TypeError) as error:
            raise ModelError(
                f"{self._path}, which says what revision of {self.name} is served, is damaged; "
                "delete it to take the newest"
            ) from error
