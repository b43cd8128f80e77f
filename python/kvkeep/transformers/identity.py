"""What tells one model's keys and values from another's, and from its own after it has changed."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import torch
import transformers
from transformers import PreTrainedModel

from kvkeep.errors import InvalidArgumentError, UnsupportedError
from kvkeep.transformers.attention import is_switched
from kvkeep.transformers.snapshot import Snapshot
from kvkeep.transformers.survey import Survey

_VARIANT_SALT = "kvkeep-variant:"


def model_digest(model: PreTrainedModel) -> str:
    """Covers the weights' content, the config and the code's version, and not the model's name."""
    config = model.config.to_dict()
    config.pop("_name_or_path", None)
    tensors = model.state_dict() | dict(model.named_buffers())
    views = {name: (t.data_ptr(), t.dtype, t.shape, t.stride()) for name, t in tensors.items()}
    distinct = {view: tensors[name] for name, view in views.items()}  # Tied weights are read once.
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        found = dict(zip(distinct, threads.map(_tensor_digest, distinct.values()), strict=True))
    digests = {name: found[view] for name, view in views.items()}
    description = [type(model).__qualname__, transformers.__version__, config, digests]
    return hashlib.sha256(json.dumps(description, default=str).encode()).hexdigest()


class ModelWatch:
    """A pool's identity is fixed when it is made. Each state of the model that it does not describe
    is a variant, whose name goes into the salt of its blocks. Safe from any thread."""

    def __init__(self, model: PreTrainedModel, survey: Survey) -> None:
        self._model, self._survey = model, survey
        first = Snapshot(model)
        self.keys_depend_on_length = first.keys_depend_on_length
        self._spans = survey.spans()
        self._described = first.digest() if first.is_stock else None

    def snapshot(self, model: PreTrainedModel) -> Snapshot:
        """Raises an error if the pool cannot serve the model as it now is."""
        if model is not self._model:
            raise InvalidArgumentError("this cache serves only the model that it was made for")
        now = Snapshot(model)
        if (
            (self._spans and not is_switched(model))
            or self._survey.spans() != self._spans
            or now.keys_depend_on_length != self.keys_depend_on_length
        ):
            raise InvalidArgumentError("the model's attention has changed: make a new ModelCache")
        if model.training or now.has_dropout:  # It would be stored, and served to later calls.
            raise UnsupportedError("the model is in training mode: call model.eval()")
        return now

    def variant(self, snapshot: Snapshot) -> str:
        """Reads every weight. Empty for the model that the pool's identity describes."""
        digest = snapshot.digest()
        return "" if digest == self._described else digest


def salt_for(variant: str, cache_salt: str) -> str:
    """No two pairs give the same."""
    if not isinstance(cache_salt, str):
        raise InvalidArgumentError(f"cache_salt must be a str, not {type(cache_salt).__name__}")
    if variant or cache_salt.startswith(_VARIANT_SALT):
        return f"{_VARIANT_SALT}{variant}:{cache_salt}"
    return cache_salt


def _tensor_digest(tensor: torch.Tensor) -> str:
    content = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return f"{tensor.dtype} {list(tensor.shape)} {hashlib.sha256(content).hexdigest()}"
