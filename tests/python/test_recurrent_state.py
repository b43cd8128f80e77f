"""Recurrent state through the Python API, with a toy model on NumPy."""

import numpy as np
import pytest

import kvkeep
from kvkeep import errors

DIM = 32
EMBEDDINGS = np.random.default_rng(2).normal(size=(400, DIM)).astype("f")
ATTENTION = [kvkeep.Layer(kv_heads=1, key_dim=DIM)]
STATE_BYTES = [4 * DIM, 4 * DIM * DIM]  # The last input, for a convolution, and a matrix.
PROMPT = list(range(100))


def open_cache(layers=ATTENTION, **options):
    options = {"model_identity": "toy", "kv_cache_bytes": "1MiB"} | options
    return kvkeep.PagedCache(kvkeep.Layout(layers, state_bytes=STATE_BYTES), **options)


def floats_of(state):
    """The state to update, in the pool."""
    after = np.from_dlpack(state.after).view("f")
    after[:] = 0 if state.before is None else np.from_dlpack(state.before).view("f")
    return after


def forward(cache, *parts):
    """Returns the outputs of the step's last row."""
    with cache.step(*parts) as step:
        rows = []
        for part, *states in zip(step.parts, step.map_state(0), step.map_state(1), strict=True):
            last, matrix = floats_of(states[0]), floats_of(states[1]).reshape(DIM, DIM)
            for x in EMBEDDINGS[part.tokens]:
                matrix[:] = 0.98 * matrix + np.outer(x, last) / DIM
                last[:] = x
                rows.append((matrix * x).sum(1))
        hidden = np.array(rows)[:, None]
        outputs = hidden.copy()
        if cache.layout.layers:
            step.append(0, hidden, hidden)
            step.attend(0, hidden, outputs)
    return outputs[-1].tolist()


def finish(cache, sequence):
    while True:
        outputs = forward(cache, sequence)
        if sequence.computed_tokens == sequence.tokens:
            return outputs


def cold(tokens, layers=ATTENTION):
    cache = open_cache(layers, enable_prefix_caching=False)
    return forward(cache, (cache.allocate(tokens), len(tokens)))


@pytest.mark.parametrize("layers", [ATTENTION, []], ids=["hybrid", "recurrent"])
def test_hits_at_checkpoints_equal_cold_in_the_pool_and_from_disk(tmp_path, layers):
    tiers = kvkeep.Tiers(disk_directory=tmp_path / "kv", disk_bytes="16MiB", timeout_seconds=20)
    other = [*PROMPT[:40], 300, 301]
    assert cold(PROMPT, layers) != cold([399, *PROMPT[1:]], layers)
    with open_cache(layers, tiers=tiers) as cache:
        with cache.allocate(PROMPT, resume_points=[40]) as sequence:
            for end in (32, 96, 100):
                assert sequence.chunk_end == end
                outputs = forward(cache, sequence)
            assert outputs == cold(PROMPT, layers)
        assert cache.stats().checkpoint_bytes == 2 * 8192
        hit = cache.allocate(other)
        assert (hit.cached_tokens, finish(cache, hit)) == (32, cold(other, layers))
    with open_cache(layers, tiers=tiers) as cache:
        assert cache.allocate(PROMPT, tenant="other").cached_tokens == 0
        hit = cache.allocate(PROMPT)
        assert (hit.restored_tokens, finish(cache, hit)) == ({"disk": 96}, outputs)


def test_forks_in_one_step_and_a_failed_step_leave_each_state_right():
    cache = open_cache()
    parent = cache.allocate(PROMPT)
    finish(cache, parent)
    child = parent.fork()
    parent.extend([300, 302])
    child.extend([301])
    with pytest.raises(ValueError, match="recurrent layer 1 has not"), cache.step(parent) as step:
        step.map_layer(0)
        floats_of(step.map_state(0)[0])[:] = np.nan
    assert forward(cache, (parent, 1), child) == cold([*PROMPT, 301])
    assert forward(cache, parent) == cold([*PROMPT, 300, 302])


def test_the_earlier_state_is_read_only_and_no_array_is_left_without_memory():
    cache = open_cache([])
    sequence = cache.allocate([1, 2])
    forward(cache, (sequence, 1))
    with cache.step(sequence) as step:
        before, after = map(np.from_dlpack, step.map_state(0)[0])
        assert before.view("f").tolist() == EMBEDDINGS[1].tolist()
        assert (before.flags.writeable, after.flags.writeable) == (False, True)
        step.abort()
    cache.close()
    del cache, sequence, step
    after[:] = 7
    assert after.sum() == 7 * STATE_BYTES[0]


def test_the_layouts_peak_is_the_least_pool_that_runs_a_sequence():
    layout = kvkeep.Layout(ATTENTION, state_bytes=[4 * DIM, "4KiB"])
    assert layout.state_bytes == tuple(STATE_BYTES)
    size = layout.peak_bytes(112)
    assert (layout.longest_sequence(size), layout.longest_sequence(size - 1)) == (112, 96)
    cache = open_cache(kv_cache_bytes=size)
    assert finish(cache, cache.allocate(PROMPT)) == cold(PROMPT)
    with pytest.raises(errors.ContextLengthError):
        open_cache(kv_cache_bytes=size - 1).allocate(PROMPT)


def test_a_hybrids_config_gives_both_kinds_of_layer():
    config = {"model_type": "lfm2", "hidden_size": 1024, "num_hidden_layers": 3, "conv_L_cache": 3}
    config |= {"num_attention_heads": 16, "num_key_value_heads": 8}
    layout = kvkeep.Layout.from_model(config | {"layer_types": ["conv", "full_attention", "conv"]})
    assert (len(layout.layers), layout.state_bytes) == (1, (4 * 1024 * 2,) * 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kvkeep.Layout(), "no attention layer, and no recurrent one"),
        (lambda: kvkeep.Layout(state_bytes=64), "a size for each recurrent layer"),
        (lambda: kvkeep.Layout(state_bytes=[64, 0]), "recurrent layer 1 must have from 1"),
        (lambda: kvkeep.Layout(state_bytes=[1.5]), "state_bytes must be a whole number"),
        (lambda: open_cache().allocate([1], resume_points=[0.5]), "a resume point must be"),
        (lambda: (one := open_cache()).step(one.allocate([1])).map_state(2), "from 0 to 1, not 2"),
    ],
)
def test_a_bad_argument_about_state_is_named(call, message):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        call()
