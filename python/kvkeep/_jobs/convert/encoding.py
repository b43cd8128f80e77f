"""Makes the bytes of one GGUF tensor from a checkpoint's, a few rows at a time."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, cast

import gguf
import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from kvkeep._jobs.convert.safetensors import StoredTensor
from kvkeep._jobs.convert.tensors import Part, TensorSpec
from kvkeep.errors import ModelError

MXFP4 = cast(GGMLQuantizationType, 39)  # The gguf package knows it only from version 0.18.
MXFP4_BLOCK_ELEMENTS = 32
_MXFP4_BLOCK_BYTES = 17  # An exponent, and four bits for each element.
_MXFP4_NAN = 255


def tensor_type(spec: TensorSpec, weight_type: str) -> GGMLQuantizationType:
    if spec.is_mxfp4:
        return MXFP4
    if spec.always_f32 or len(spec.shape) == 1:
        return GGMLQuantizationType.F32
    kind = GGMLQuantizationType[weight_type]
    block_elements, _ = gguf.GGML_QUANT_SIZES[kind]
    return GGMLQuantizationType.F16 if spec.shape[-1] % block_elements else kind


def size_bytes(shape: tuple[int, ...], kind: GGMLQuantizationType) -> int:
    if kind == MXFP4:
        return math.prod(shape) // MXFP4_BLOCK_ELEMENTS * _MXFP4_BLOCK_BYTES
    return math.prod(gguf.quant_shape_to_byte_shape(shape, kind))


def encode(
    spec: TensorSpec, kind: GGMLQuantizationType, stored: Mapping[str, StoredTensor]
) -> Iterator[NDArray[Any]]:
    if kind == MXFP4:
        yield from _repack_mxfp4(spec, stored)
        return
    if not spec.parts:
        yield gguf.quantize(np.zeros(spec.shape, np.float32), kind)
    head_dim = spec.interleaved_head_dim
    width = 1 if len(spec.shape) == 1 or spec.gguf_name.endswith(".bias") else spec.shape[-1]
    limit = np.finfo(np.float16 if kind == GGMLQuantizationType.F16 else np.float32).max
    for part in spec.parts:
        for rows in _read_rows(part, stored[part.name], width, head_dim or 1):
            with np.errstate(over="ignore"):  # The check below names the tensor.
                rows = rows if part.scale == 1 else rows * np.float32(part.scale)
                rows = spec.change(rows) if spec.change else rows
            if not np.abs(rows).max() <= limit:
                raise ModelError(
                    f"tensor {part.name} has a value that is not finite in {kind.name}"
                )
            if head_dim:
                halves = rows.reshape(-1, 2, head_dim // 2, width)
                rows = halves.swapaxes(1, 2).reshape(rows.shape)
            yield gguf.quantize(rows, kind)


def _read_rows(
    part: Part, tensor: StoredTensor, width: int, multiple: int
) -> Iterator[NDArray[np.float32]]:
    if part.transposed:  # This holds a whole matrix: one of one expert's.
        chunks = (stack.swapaxes(1, 2).reshape(-1, width) for stack in tensor.chunks(1))
    else:
        whole = tensor.view(width, part.rows)
        chunks = (rows for rows in whole.chunks(multiple if part.parity is None else 2))
    return (np.ascontiguousarray(_of_parity(rows, part)) for rows in chunks)


def _of_parity(rows: NDArray[Any], part: Part) -> NDArray[Any]:
    return rows if part.parity is None else rows[part.parity :: 2]


def _repack_mxfp4(spec: TensorSpec, stored: Mapping[str, StoredTensor]) -> Iterator[NDArray[Any]]:
    """No value changes. A checkpoint's byte has two neighbours, and ggml's has element i of a block
    with i + 16. In both the lower four bits come first."""
    blocks, scales = spec.parts
    experts = zip(stored[blocks.name].raw_chunks(1), stored[scales.name].raw_chunks(1), strict=True)
    for pairs, exponents in experts:
        pairs, exponents = _of_parity(pairs[0], blocks), _of_parity(exponents[0], scales)
        if exponents.max() == _MXFP4_NAN:
            raise ModelError(f"tensor {scales.name} has a value that is not finite in MXFP4")
        first, second = np.split(pairs, 2, axis=-1)
        packed = np.empty((*exponents.shape, _MXFP4_BLOCK_BYTES), np.uint8)
        packed[..., 0] = exponents
        packed[..., 1::2] = (first & 0x0F) | (second << 4)
        packed[..., 2::2] = (first >> 4) | (second & 0xF0)
        yield packed
