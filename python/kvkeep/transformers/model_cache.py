"""One model's pool and tiers, which last from one call of `generate` to the next."""

import inspect
import logging
from collections.abc import Iterable
from typing import Any, Self

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from kvkeep.cache import PagedCache
from kvkeep.calibration import CALIBRATION_TEXT
from kvkeep.errors import InvalidArgumentError, UnsupportedError
from kvkeep.layout import Layout
from kvkeep.transformers.attention import switch_attention
from kvkeep.transformers.batch_cache import BatchCache, add_hooks
from kvkeep.transformers.identity import ModelWatch, model_digest
from kvkeep.transformers.state import RecurrentStates
from kvkeep.transformers.survey import Survey, check_architecture, has_attention, refuse

_PROBE_TOKENS = [11, 5, 7, 3, 13, 9, 4, 12]
# Of a token's logits. Rounding in a bfloat16 model stays well below it.
_MAX_PROBE_ERROR = 0.1


class ModelCache:
    """Paging, prefix reuse, quantised KV and tiers for a decoder-only model. Safe from any thread.

    A quantised `kv_cache_dtype` needs the `tokenizer`, to calibrate with. `model_identity` is by
    default a digest of the weights. Other `options`, such as `tiers`, are those of `PagedCache`.
    Calls of the model that are not given one of its caches give the same results as before. The
    model may be a `PeftModel`, and its weights and adapters may change: KV is reused only while
    they are as they were when it was made.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | None = None,
        *,
        kv_cache_bytes: int | str = "1GiB",
        kv_cache_dtype: str = "f16",
        block_size: int = 16,
        model_identity: str | None = None,
        **options: Any,
    ) -> None:
        self._generator = model
        model = _without_peft_wrapper(model)
        check_architecture(model)
        self._model = model
        parameters = inspect.signature(model.forward).parameters
        self._keyword = "cache" if "cache" in parameters else "past_key_values"

        with torch.no_grad():
            self._states = RecurrentStates(model, _PROBE_TOKENS, self._keyword)
            if has_attention(model):
                switch_attention(model)
            add_hooks(model)
            survey = Survey(model, _PROBE_TOKENS)
            self._watch = ModelWatch(model, survey)
            layout, exact = (
                survey.layout(name, block_size, self._states.sizes())
                for name in (kv_cache_dtype, "f16")
            )
            self._check_agreement(exact)
            if layout.bytes_per_token < exact.bytes_per_token and "kv_constants" not in options:
                options["kv_constants"] = self._calibrate(layout, tokenizer)
        if self._watch.keys_depend_on_length:
            logging.getLogger("kvkeep").warning("This model's RoPE rules out reuse of prefixes")
            options["enable_prefix_caching"] = False
        options.setdefault("threads", torch.get_num_threads())
        self.pool = PagedCache(
            layout,
            model_identity=model_digest(model) if model_identity is None else model_identity,
            kv_cache_bytes=kv_cache_bytes,
            device=str(model.device),
            **options,
        )

    def batch(
        self, *, tenant: str = "", cache_salt: str = "", resume_points: Iterable[int] = ()
    ) -> BatchCache:
        """An empty cache to pass to `generate` or `forward`. It finds its own cached prefixes.

        The options are those of `PagedCache.allocate`, for each row less its padding.
        """
        return BatchCache(self.pool, self._watch, self._states, tenant, cache_salt, resume_points)

    def generate(
        self,
        *args: Any,
        tenant: str = "",
        cache_salt: str = "",
        resume_points: Iterable[int] = (),
        **kwargs: Any,
    ) -> Any:
        """The model's `generate` on a new batch, which is released at the end."""
        _without_peft_wrapper(self._generator)  # Another adapter may be the active one by now.
        batch = self.batch(tenant=tenant, cache_salt=cache_salt, resume_points=resume_points)
        # Checkpoints often keep `use_cache=False` from training, or name a cache of their own.
        kwargs = {"use_cache": True, "cache_implementation": None} | kwargs
        try:
            return self._generator.generate(*args, **kwargs, **{self._keyword: batch})
        finally:
            batch.release()

    def close(self) -> None:
        self.pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_agreement(self, layout: Layout) -> None:
        """Refuses a model that does more in attention than its calls show, such as a bias."""
        model = self._model
        # A vocabulary begins with untrained tokens, on which rounding alone can pass the limit.
        stride = 1 + model.config.get_text_config().vocab_size // 40
        tokens = stride * torch.tensor([_PROBE_TOKENS], device=model.device)
        expected = model(tokens, use_cache=False).logits.float()
        size = layout.peak_bytes(len(_PROBE_TOKENS))
        with PagedCache(
            layout, model_identity="probe", kv_cache_bytes=size, device=str(model.device)
        ) as pool:
            inputs = {self._keyword: BatchCache(pool, self._watch, self._states), "use_cache": True}
            # Most tokens come after the cut, so that the median sees what the cache does.
            parts = [model(part, **inputs).logits for part in tokens.tensor_split([3], dim=1)]
        errors = (torch.cat(parts, 1) - expected).norm(dim=-1) / expected.norm(dim=-1)
        if not (error := float(errors.median())) <= _MAX_PROBE_ERROR:
            refuse(model, f"with kvkeep's attention, its logits differ from its own by {error:.0%}")

    def _calibrate(self, layout: Layout, tokenizer: PreTrainedTokenizerBase | None) -> bytes:
        if tokenizer is None:
            raise InvalidArgumentError("a quantised kv_cache_dtype needs the model's tokenizer")
        limit = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        return Survey(self._model, tokenizer.encode(CALIBRATION_TEXT)[:limit]).constants(layout)


def _without_peft_wrapper(model: Any) -> PreTrainedModel:
    """PEFT puts its adapters into the model that it wraps, so that is the one to watch."""
    if not hasattr(model, "active_peft_config"):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise UnsupportedError("kvkeep cannot serve an adapter that adds virtual tokens")
    return model.get_base_model()
