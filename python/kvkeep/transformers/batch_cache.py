"""The `Cache` of one batch: its tokens, and a sequence of the pool for each row.

A Cache is never shown tokens, and cannot shorten a prompt. So a hook before the model's `forward`
hands it the inputs, and replaces them with the columns that some row has yet to compute.

A recurrent layer cannot skip a column, and has a state only at the end of a pass. So for a model
with those, the hook first runs passes of its own: up to each checkpoint, and to each column at
which a row starts or stops.
"""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch
from transformers import Cache, PreTrainedModel

from kvkeep.cache import PagedCache, Sequence
from kvkeep.errors import InvalidArgumentError, UnsupportedError
from kvkeep.transformers.attention import ATTENDER, PagedAttender
from kvkeep.transformers.identity import ModelWatch, salt_for
from kvkeep.transformers.snapshot import Snapshot
from kvkeep.transformers.state import RecurrentStates

# Any other tensor would change keys and values without changing the names of their blocks.
_KNOWN_TENSORS = {"input_ids", "attention_mask", "position_ids", "labels"}


class BatchCache(Cache):
    """Made by `ModelCache.batch`. For one thread at a time."""

    def __init__(
        self,
        pool: PagedCache,
        watch: ModelWatch,
        states: RecurrentStates,
        tenant: str = "",
        cache_salt: str = "",
        resume_points: Iterable[int] = (),
    ) -> None:
        super().__init__(layers=[])
        self._pool = pool
        self._watch = watch
        self._states = states
        self._tenant, self._cache_salt = tenant, cache_salt
        self._resume_points = list(resume_points)
        # The model as it was when the sequences' KV was made.
        self._snapshot: Snapshot | None = None
        self._variant = ""
        self._sequences: list[Sequence] = []  # Empty until a pass needs them.
        self._pass: _Pass | None = None
        self.cached_tokens: list[int] = []  # For each row, those of its prompt that were reused.
        self.reset()

    def release(self) -> None:
        """Lets the pool evict its blocks. If it is used again, it looks them up as a prefix."""
        if self._pass is not None:
            self._pass.attender.step.abort()
            self._pass = None
        for sequence in self._sequences:
            sequence.free()
        self._sequences = []

    # What transformers calls.

    def reset(self) -> None:
        self.release()
        # [row][column], on the CPU. Padding has a column, but no position and no KV.
        self._tokens = torch.empty(0, 0, dtype=torch.long)
        self._real = torch.empty(0, 0, dtype=torch.bool)

    def update(self, *_: Any, **__: Any) -> NoReturn:
        """A model with the hooks is given a `_Pass` in place of this."""
        raise InvalidArgumentError("this cache serves only the model that it was made for")

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return int(self._tokens.shape[1])

    def crop(self, tokens_to_remove: int) -> None:
        """Keeps columns as a slice's end does. The next pass recomputes less than a block, or
        with recurrent layers from the last checkpoint."""
        if tokens_to_remove != 0:
            self.release()
            self._tokens = self._tokens[:, :tokens_to_remove]
            self._real = self._real[:, :tokens_to_remove]

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self._tokens.shape[1] == 0:
            return
        rows = torch.arange(len(self._tokens))[indices.cpu()]
        forks = [self._sequences[row].fork() for row in rows] if self._sequences else []
        self.release()
        self._sequences, self._tokens, self._real = forks, self._tokens[rows], self._real[rows]

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._tokens)).repeat_interleave(repeats))

    def __deepcopy__(self, memo: object) -> Self:
        other = copy.copy(self)
        other._pass = None
        other._sequences = [] if self._pass is not None else [one.fork() for one in self._sequences]
        return other

    # A forward pass.

    def _begin(self, model: PreTrainedModel, inputs: dict[str, Any]) -> dict[str, Any]:
        if self._pass is not None:  # The last one raised an exception.
            self.release()
        tokens, real = self._with_inputs(inputs)
        positions = real.cumsum(1) - 1
        width = inputs["input_ids"].shape[1]
        _check_positions(inputs.get("position_ids"), positions[:, -width:], real[:, -width:])
        snapshot = self._follow(model, width)
        fills = self._may_fill_block(width)

        wanted = _wanted_columns(inputs, width)
        try:
            if self._sequences:
                for row, sequence in enumerate(self._sequences):
                    sequence.extend(tokens[row, -width:][real[row, -width:]].tolist())
            else:
                self._allocate(tokens, real, wanted, by_row=snapshot.has_hooks)
            while self._states and (end := self._early_end(real, wanted)):
                early = {name: value for name, value in inputs.items() if name != "labels"}
                early |= {"logits_to_keep": 1, "output_hidden_states": False}
                part = tokens[:, :end], real[:, :end]
                model.forward(**self._start_pass(model, early, *part, 1, 1, fills=True))
                if not self._commit_pass(model):
                    raise UnsupportedError("the model changed while it ran, and its state is lost")
            return self._start_pass(model, inputs, tokens, real, width, wanted, fills=fills)
        except BaseException:
            self.release()
            raise

    def _pending(self, real: torch.Tensor) -> torch.Tensor:
        """[row][column] Whether it has a token that is not computed."""
        computed = torch.tensor([sequence.computed_tokens for sequence in self._sequences])
        return real & (real.cumsum(1) > computed[:, None])

    def _early_end(self, real: torch.Tensor, wanted: int) -> int | None:
        """Where a pass must end before that of the caller's last `wanted` columns, if anywhere."""
        pending = self._pending(real)
        chunk_ends = torch.tensor([sequence.chunk_end for sequence in self._sequences])
        # [column] Whether something comes between it and the next.
        changes = (pending[:, :-1] != pending[:, 1:]).any(0)
        checkpoints = (pending & (real.cumsum(1) == chunk_ends[:, None])).any(0)[:-1]
        first_wanted = real.shape[1] - wanted
        if changes[first_wanted:].any():
            raise UnsupportedError(
                "with recurrent layers, columns whose outputs are wanted cannot have padding: "
                "pass logits_to_keep=1"
            )
        stops = ((changes & pending.any(0)[:-1]) | checkpoints)[:first_wanted].nonzero()
        return int(stops[0]) + 1 if len(stops) else None

    def _start_pass(
        self,
        model: PreTrainedModel,
        inputs: dict[str, Any],
        tokens: torch.Tensor,
        real: torch.Tensor,
        width: int,
        wanted: int,
        *,
        fills: bool,
    ) -> dict[str, Any]:
        """Begins a step over all of `tokens` that is not computed. Returns the model's inputs."""
        device = model.device
        active = self._pending(real)
        first = min(int(active.any(0).int().argmax()), tokens.shape[1] - wanted)
        active = active[:, first:]
        counts = {row: count for row, count in enumerate(active.sum(1).tolist()) if count}
        stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
        parts = [(self._sequences[row], count) for row, count in counts.items()]
        step = self._pool.step(*parts, stream=stream)
        indices = None if active.all() else active.flatten().nonzero().flatten().to(device)
        attender = PagedAttender(step, indices)
        self._pass = _Pass(self, attender, list(counts), first, width, fills, tokens, real)
        self._states.load(step, self._pass.rows, len(tokens), self._pass)
        inputs = inputs | {
            "input_ids": tokens[:, first:].to(device),
            "position_ids": (real.cumsum(1) - 1)[:, first:].clamp(min=0).to(device),
            # A mask of four axes is passed on as it is, so that none is built.
            "attention_mask": torch.zeros(len(tokens), 1, 1, 1, dtype=model.dtype, device=device),
            _keyword_of(inputs, BatchCache): self._pass,
            "use_cache": True,
            ATTENDER: attender,
        }
        if tokens.shape[1] - first > width:  # Earlier columns are recomputed, and not wanted.
            inputs["logits_to_keep"] = min(inputs.get("logits_to_keep") or width, width)
        return inputs

    def _commit_pass(self, model: PreTrainedModel) -> bool:
        """False if the model changed during the pass, whose KV is then no variant's."""
        assert self._pass is not None and self._snapshot is not None
        done = self._pass
        if done.may_fill_block and not Snapshot(model).looks_like(self._snapshot):
            self.release()
            return False
        self._states.store(done.attender.step, done.rows, done)
        done.attender.step.commit()
        self._pass = None
        return True

    def _follow(self, model: PreTrainedModel, width: int) -> Snapshot:
        """Lets go of KV that the model as it now is would not make, so that the pass recomputes it.

        Reading every weight for each token would halve the speed of decoding. It is enough to do so
        before a block fills, since others can reuse only full ones.
        """
        now = self._watch.snapshot(model)
        if self._may_fill_block(width) or not (self._snapshot and now.looks_like(self._snapshot)):
            variant = self._watch.variant(now)
            if variant != self._variant:
                self.release()
            self._variant = variant
        self._snapshot = now
        return now

    def _may_fill_block(self, width: int) -> bool:
        if width > 1 or not self._sequences:
            return True
        return bool(((self._real.sum(1) + 1) % self._pool.layout.block_size == 0).any())

    def _end(self, model: PreTrainedModel, outputs: Any) -> Any:
        assert self._pass is not None
        done = self._pass
        self._commit_pass(model)
        self._tokens, self._real = done.tokens, done.real
        if isinstance(outputs, tuple):
            return tuple(self if output is done else output for output in outputs)
        outputs[_keyword_of(outputs, _Pass)] = self
        if hidden := outputs.get("hidden_states"):
            outputs["hidden_states"] = tuple(layer[:, -done.width :] for layer in hidden)
        return outputs

    def _with_inputs(self, inputs: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        for name, value in inputs.items():
            if torch.is_tensor(value) and name not in _KNOWN_TENSORS:
                raise UnsupportedError(f"with kvkeep's cache, a model cannot take a tensor {name}")
        if inputs.get("output_attentions") or inputs.get("use_cache") is False:
            raise UnsupportedError("kvkeep needs use_cache=True and output_attentions=False")
        tokens, mask = inputs.get("input_ids"), inputs.get("attention_mask")
        if tokens is None or tokens.ndim != 2 or tokens.numel() == 0:
            raise InvalidArgumentError("input_ids must be [rows, tokens], with new tokens")
        tokens = tokens.cpu().long()
        real = torch.ones_like(tokens, dtype=torch.bool)
        if past := self._tokens.shape[1]:
            if len(tokens) != len(self._tokens):
                raise InvalidArgumentError(
                    f"the cache has {len(self._tokens)} rows, but input_ids has {len(tokens)}"
                )
            tokens, real = torch.cat([self._tokens, tokens], 1), torch.cat([self._real, real], 1)
        if mask is not None:
            if mask.shape != tokens.shape or (past and (mask[:, :past].cpu() != self._real).any()):
                raise InvalidArgumentError(
                    f"attention_mask must be {list(tokens.shape)}: that of the cached tokens, "
                    "and then that of input_ids"
                )
            real = mask.cpu().bool()
        return tokens, real

    def _allocate(
        self, tokens: torch.Tensor, real: torch.Tensor, wanted: int, *, by_row: bool
    ) -> None:
        """The pool never reuses the last token that it is given: here, the first wanted one.
        `by_row` keeps rows apart, for a hook that may treat each differently."""
        for index, (row, mask) in enumerate(zip(tokens, real, strict=True)):
            salt = salt_for(self._variant + (f"/{index}" if by_row else ""), self._cache_salt)
            prompt = row[mask].tolist()
            known = max(int(mask[: len(mask) - wanted + 1].sum()), 1)
            sequence = self._pool.allocate(
                prompt[:known],
                tenant=self._tenant,
                cache_salt=salt,
                resume_points=self._resume_points,
            )
            self._sequences.append(sequence)
            sequence.extend(prompt[known:])
        if self._tokens.shape[1] == 0:
            self.cached_tokens = [sequence.cached_tokens for sequence in self._sequences]


@dataclass(eq=False)
class _Pass(Cache):
    """Stands in for a BatchCache during one forward pass, so that a failure changes nothing."""

    batch: BatchCache
    attender: PagedAttender
    rows: list[int]  # Those of the batch that are in the step.
    first_column: int  # Of those that the model is given.
    width: int  # Of the caller's input_ids.
    may_fill_block: bool
    tokens: torch.Tensor  # The batch's, once the pass has succeeded.
    real: torch.Tensor

    def __post_init__(self) -> None:
        super().__init__(layers=self.batch._states.empty_layers())

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Attention stores them, since some models change them on the way there."""
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.first_column


def _wanted_columns(inputs: dict[str, Any], width: int) -> int:
    """How many of the last columns the caller needs outputs for, which rules out their reuse."""
    keep = None if inputs.get("output_hidden_states") else inputs.get("logits_to_keep")
    return int(min(keep or width, width))


def _check_positions(given: torch.Tensor | None, counted: torch.Tensor, real: torch.Tensor) -> None:
    if given is not None and (given.ndim != 2 or ((given.cpu() != counted) & real).any()):
        raise UnsupportedError("position_ids must count each row's tokens from 0, less its padding")


def add_hooks(model: PreTrainedModel) -> None:
    """Once for a model. They leave calls with any other cache alone."""
    if _before_forward not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_before_forward, with_kwargs=True)
        model.register_forward_hook(_after_forward, with_kwargs=True)


def _keyword_of(values: Mapping[str, Any], kind: type) -> str:
    """A cache's is `cache` or `past_key_values`, by transformers' version. Empty if none."""
    return next((name for name, value in values.items() if isinstance(value, kind)), "")


def _before_forward(
    model: PreTrainedModel, positional: tuple[Any, ...], inputs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if not (keyword := _keyword_of(inputs, BatchCache)):
        return None
    if len(positional) > 1:
        raise InvalidArgumentError("with kvkeep's cache, pass all but input_ids by keyword")
    inputs = inputs | dict(zip(["input_ids"], positional, strict=False))
    return (), inputs[keyword]._begin(model, inputs)


def _after_forward(model: PreTrainedModel, _: object, inputs: dict[str, Any], outputs: Any) -> Any:
    keyword = _keyword_of(inputs, _Pass)
    return inputs[keyword].batch._end(model, outputs) if keyword else None
