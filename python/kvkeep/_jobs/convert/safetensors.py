"""Reads safetensors files a few rows at a time, so that memory does not grow with the model."""

import json
import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvkeep._jobs.convert.settings import Settings
from kvkeep.errors import ModelError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_CHUNK_ELEMENTS = 1 << 18
_STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "U8": "u1"}


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset_bytes: int
    size_bytes: int
    dtype: str
    shape: tuple[int, ...]

    def check(self, name: str, shape: tuple[int, ...], *, is_mxfp4: bool = False) -> None:
        if self.dtype not in (allowed := ("U8",) if is_mxfp4 else ("F32", "F16", "BF16")):
            raise ModelError(f"tensor {name} is {self.dtype}, and not {' or '.join(allowed)}")
        if self.shape != shape:
            raise ModelError(f"tensor {name} has shape {self.shape}; config.json implies {shape}")
        if self.size_bytes != math.prod(shape) * np.dtype(_STORAGE[self.dtype]).itemsize:
            raise ModelError(f"{self.path.name} is damaged: tensor {name} has the wrong size")

    def view(self, row_elements: int, rows: range | None) -> "StoredTensor":
        """Consecutive rows, or all, of the tensor taken as a matrix of that width."""
        rows = rows or range(math.prod(self.shape) // row_elements)
        row_bytes = row_elements * np.dtype(_STORAGE[self.dtype]).itemsize
        return replace(
            self,
            offset_bytes=self.offset_bytes + rows.start * row_bytes,
            size_bytes=len(rows) * row_bytes,
            shape=(len(rows), row_elements),
        )

    def raw_chunks(self, step: int) -> Iterator[NDArray[Any]]:
        """The tensor as it is stored, in slices of `step` along its first axis."""
        storage = np.dtype(_STORAGE[self.dtype])
        row_bytes = math.prod(self.shape[1:]) * storage.itemsize
        with self.path.open("rb") as file:
            file.seek(self.offset_bytes)
            for start in range(0, self.shape[0], step):
                rows = min(step, self.shape[0] - start)
                values = np.frombuffer(file.read(rows * row_bytes), storage)
                yield values.reshape(rows, *self.shape[1:])

    def chunks(self, row_multiple: int) -> Iterator[NDArray[np.float32]]:
        """The tensor in slices along its first axis, each a multiple of `row_multiple` long."""
        row_elements = math.prod(self.shape[1:])
        step = max(1, _CHUNK_ELEMENTS // (row_elements * row_multiple)) * row_multiple
        for values in self.raw_chunks(step):
            if self.dtype == "BF16":  # The upper half of an F32.
                values = (values.astype(np.uint32) << 16).view(np.float32)
            yield values.astype(np.float32, copy=False)

    def equals(self, other: "StoredTensor") -> bool:
        """Both have been checked, against one shape."""
        return self is other or all(map(np.array_equal, self.chunks(1), other.chunks(1)))


def _entry_file(config: Settings, files: Collection[str]) -> str:
    usual = INDEX_FILE if INDEX_FILE in files and SINGLE_FILE not in files else SINGLE_FILE
    return config.get("transformers_weights", str, usual)


def _is_index(name: str) -> bool:
    return name.endswith(".safetensors.index.json") and Path(name).name == name


def _weight_map(index: Path) -> dict[str, str]:
    return Settings.read(index).get("weight_map", dict)


def listed_tensors(folder: Path, config: Settings, files: Collection[str]) -> list[str]:
    """The names that are known before `weight_files` are fetched: none, if that is one file and it
    is not in `folder`."""
    entry = _entry_file(config, files)
    if _is_index(entry):
        return list(_weight_map(folder / entry))
    return list(_read_header(folder / entry)) if (folder / entry).is_file() else []


def weight_files(folder: Path, config: Settings, files: Collection[str]) -> list[str]:
    """Those of a checkpoint's `files` that transformers takes the weights from. Only an index need
    be in `folder` yet."""
    origin, names = config.origin, [entry := _entry_file(config, files)]
    if _is_index(entry):
        origin, names = entry, list(_weight_map(folder / entry).values())
    for name in names:
        if not isinstance(name, str) or Path(name).name != name:
            raise ModelError(f"{origin} names {name!r}, which is not a file beside it")
        if not name.endswith(".safetensors"):
            raise ModelError(f"{origin} names {name!r}, which is not a safetensors file")
    if missing := set(names).difference(files):
        raise ModelError(f"the checkpoint has no {min(missing)}")
    return sorted(set(names))


def read_tensors(
    folder: Path, config: Settings, files: Iterable[Path] | None = None
) -> dict[str, StoredTensor]:
    """`files` are the checkpoint's `weight_files`, if they are not in its `folder`."""
    if files is None:
        present = {path.name for path in folder.iterdir() if path.is_file()}
        files = [folder / name for name in weight_files(folder, config, present)]
    return {name: tensor for file in files for name, tensor in _read_header(file).items()}


def _read_header(path: Path) -> dict[str, StoredTensor]:
    damaged = ModelError(f"{path.name} is cut short, or is not a safetensors file")
    file_bytes = path.stat().st_size
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > min(file_bytes, _MAX_HEADER_BYTES):
            raise damaged
        header = file.read(header_bytes)
    data_start = 8 + header_bytes
    tensors = {}
    try:
        for name, entry in json.loads(header).items():
            if name == "__metadata__":
                continue
            begin, end = map(int, entry["data_offsets"])
            if not 0 <= begin <= end <= file_bytes - data_start:
                raise damaged
            shape = tuple(map(int, entry["shape"]))
            dtype = str(entry["dtype"])
            tensors[name] = StoredTensor(path, data_start + begin, end - begin, dtype, shape)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise damaged from error
    return tensors
