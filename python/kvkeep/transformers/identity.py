"""What tells one model's keys and values from another's."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import torch
import transformers
from transformers import PreTrainedModel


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


def weights_state(model: PreTrainedModel) -> list[tuple[int, int]]:
    """Quick to take. It changes when a weight is replaced, or written other than through `data`."""
    return [
        (weight.data_ptr(), 0 if weight.is_inference() else weight._version)
        for weight in model.parameters()
    ]


def keys_depend_on_length(model: PreTrainedModel) -> bool:
    """Some kinds of RoPE pick their frequencies by the longest row of each pass."""
    kinds = (str(getattr(module, "rope_type", "")) for module in model.modules())
    return any("dynamic" in kind or "longrope" in kind for kind in kinds)


def _tensor_digest(tensor: torch.Tensor) -> str:
    content = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return f"{tensor.dtype} {list(tensor.shape)} {hashlib.sha256(content).hexdigest()}"
