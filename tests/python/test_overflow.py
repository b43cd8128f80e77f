"""Keys and values that the cache cannot hold, through the Python API."""

import numpy as np
import pytest

import kvkeep
from kvkeep import errors


@pytest.mark.parametrize("kv_cache_dtype", ["f16", "fp8", "int8", "int4"])
@pytest.mark.parametrize(
    ("dtype", "element"), [(np.float32, np.nan), (np.float16, -np.inf), (np.float32, 1e5)]
)
def test_a_sequence_that_overflows_is_left_out_of_its_step(
    kv_cache_dtype, dtype, element, tmp_path, monkeypatch
):
    monkeypatch.setenv("KVKEEP_HOME", str(tmp_path))
    layout = kvkeep.Layout([kvkeep.Layer(kv_heads=2, key_dim=32, kv_cache_dtype=kv_cache_dtype)])
    cache = kvkeep.PagedCache(layout, model_identity="toy", kv_cache_bytes="1MiB")
    sound, broken = cache.allocate(range(40)), cache.allocate(range(100, 140))
    keys = np.ones((80, 2, 32), dtype)
    keys[79, 1, 31] = element
    failure = pytest.raises(errors.UnsupportedError, match=r"In part 1, .* position 39 overflow")
    with failure, cache.step(sound, broken) as step:
        step.append(0, keys, np.ones_like(keys))
    assert (sound.computed_tokens, broken.computed_tokens) == (40, 0)
    assert cache.allocate(range(40)).cached_tokens == 32
    assert cache.allocate(range(100, 140)).cached_tokens == 0
