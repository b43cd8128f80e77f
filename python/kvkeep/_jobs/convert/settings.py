"""Typed access to a checkpoint's JSON files, with errors that name the file and the field."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from kvkeep.errors import ModelError

T = TypeVar("T")
Number = TypeVar("Number", int, float)


@dataclass(frozen=True)
class Settings:
    """A JSON object. A null field counts as absent."""

    origin: str
    fields: dict[str, Any]

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> Self:
        if not path.exists():
            if optional:
                return cls(path.name, {})
            raise ModelError(f"the checkpoint has no {path.name}")
        try:
            fields = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{path.name} is not valid JSON: {error}") from error
        if not isinstance(fields, dict):
            raise ModelError(f"{path.name} does not hold a JSON object")
        return cls(path.name, fields)

    def __contains__(self, name: str) -> bool:
        return self.fields.get(name) is not None

    def spelling(self, *names: str) -> str:
        """The first of a field's names that is present, or else the last."""
        return next((name for name in names if name in self), names[-1])

    def get(self, name: str, kind: type[T], default: T | None = None) -> T:
        """The field's value. It is required unless there is a default."""
        value = self.fields[name] if name in self else default
        if value is None:
            raise ModelError(f"{self.origin} has no `{name}`")
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            raise ModelError(f"`{name}` in {self.origin} is not of type {kind.__name__}")
        return value

    def positive(self, name: str, kind: type[Number], default: Number | None = None) -> Number:
        value = self.get(name, kind, default)
        if not 0 < value < (2**31 if kind is int else 1e38):
            raise ModelError(f"`{name}` in {self.origin} is out of range: {value}")
        return value

    def section(self, name: str) -> "Settings":
        """A nested object, which is empty if absent."""
        return Settings(f"{self.origin}'s {name}", self.get(name, dict, {}))

    def objects(self, name: str) -> list["Settings"]:
        """A list of nested objects, which is empty if absent."""
        items = self.get(name, list, [])
        return [Settings(self.origin, {name: item}).section(name) for item in items]

    def require(self, name: str, supported: object) -> None:
        """Refuses a field that is present with any value but `supported`."""
        if name in self and self.fields[name] != supported:
            raise self.unsupported(name)

    def unsupported(self, name: str, reason: str = "") -> ModelError:
        value = json.dumps(self.fields.get(name))[:400]
        message = f"`{name}` in {self.origin} is {value}, which kvkeep cannot convert"
        return ModelError(f"{message}: {reason}" if reason else message)
