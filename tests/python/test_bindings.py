"""The Python API, on NumPy. tests/package has PyTorch, and the package as pip installs it."""

import ctypes
import os
import sys
import threading

import numpy as np
import pytest

import kvkeep
from kvkeep import errors

HEADS, KV_HEADS, DIM = 4, 2, 32
# Queries, keys and values of each token. They have offsets, as a real model's do.
_random = np.random.default_rng(1)
TABLES = [
    (_random.normal(size=(400, heads, DIM)) + _random.normal(0, offset, (heads, DIM))).astype("f")
    for heads, offset in [(HEADS, 0), (KV_HEADS, 5), (KV_HEADS, 5)]
]
PROMPT = list(range(100))


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("KVKEEP_HOME", str(tmp_path / "home"))


def layout_of(**layer):
    return kvkeep.Layout([kvkeep.Layer(**{"kv_heads": KV_HEADS, "key_dim": DIM} | layer)])


def open_cache(layout=None, **options):
    options = {"model_identity": "toy", "kv_cache_bytes": "1MiB"} | options
    return kvkeep.PagedCache(layout or layout_of(), **options)


def forward(cache, *parts, **options):
    with cache.step(*parts) as step:
        tokens = [token for part in step.parts for token in part.tokens]
        queries, keys, values = (table[tokens] for table in TABLES)
        outputs = np.empty_like(queries)
        step.append(0, keys, values)
        step.attend(0, queries, outputs, **options)
    return outputs


def reference(tokens, window=1000, scale=DIM**-0.5):
    queries, keys, values = (table[tokens].astype("d") for table in TABLES)
    keys, values = (each.repeat(HEADS // KV_HEADS, axis=1) for each in (keys, values))
    distance = np.subtract.outer(range(len(tokens)), range(len(tokens)))
    weights = np.exp(scale * np.einsum("qhd,khd->hqk", queries, keys))
    weights *= (distance >= 0) & (distance < window)
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), values)


@pytest.mark.parametrize("window", [None, 20])
def test_a_batch_in_chunks_matches_plain_attention(window):
    cache = open_cache(layout_of(sliding_window=window), threads=2)
    first, second = cache.allocate(PROMPT), cache.allocate(np.arange(200, 217))
    start = forward(cache, (first, 37), scale=0.1)
    assert (first.tokens, first.computed_tokens) == (100, 37)
    outputs = np.concatenate([start, forward(cache, first, second, scale=0.1)])
    expected = [reference(tokens, window or 1000, 0.1) for tokens in (PROMPT, range(200, 217))]
    np.testing.assert_allclose(outputs, np.concatenate(expected), atol=0.02)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_strided_views_are_read_and_written_where_they_lie(dtype):
    cache = open_cache()
    fused = np.concatenate([table[:100] for table in TABLES], axis=1).astype(dtype)
    fused.flags.writeable = False
    by_head = np.full((HEADS, 100, DIM + 3), 7, dtype)
    with cache.step(cache.allocate(PROMPT)) as step:
        step.append(0, fused[:, 4:6], fused[:, 6:])
        step.attend(0, fused[:, :4], by_head.transpose(1, 0, 2)[..., :DIM])
    np.testing.assert_allclose(by_head.transpose(1, 0, 2)[..., :DIM], reference(PROMPT), atol=0.05)
    assert (by_head[..., DIM:] == 7).all()


def test_forks_share_blocks_then_diverge_and_are_freed_with_their_last_reference():
    cache = open_cache()
    parent = cache.allocate(PROMPT)
    forward(cache, parent)
    held = cache.stats().held_bytes
    child = parent.fork()
    assert cache.stats().held_bytes == held > 0
    parent.extend([300])
    child.extend([301])
    expected = [reference([*PROMPT, token])[-1] for token in (300, 301)]
    np.testing.assert_allclose(forward(cache, parent, child), expected, atol=0.02)
    del parent, child
    assert (cache.stats().sequences, cache.stats().held_bytes) == (0, 0)


def test_the_disk_gives_the_same_bits_to_the_same_tenant_until_it_is_erased(tmp_path):
    tiers = kvkeep.Tiers(disk_directory=tmp_path / "kv", disk_bytes="16MiB", timeout_seconds=20)
    with open_cache(tiers=tiers) as cache:
        cold = forward(cache, cache.allocate(PROMPT, tenant="a"))
        cache.flush()
        assert cache.stats().tiers["disk"].written_bytes > 0
    with open_cache(tiers=tiers) as cache:
        assert cache.allocate(PROMPT, tenant="b").cached_tokens == 0
        assert cache.allocate(PROMPT, tenant="a", cache_salt="s").cached_tokens == 0
        with cache.allocate(PROMPT, tenant="a") as sequence:
            assert (sequence.cached_tokens, sequence.restored_tokens) == (96, {"disk": 96})
            np.testing.assert_array_equal(forward(cache, sequence), cold[96:])
        assert cache.erase("a").erased_tiers == ["pool", "disk"]
        assert cache.allocate(PROMPT, tenant="a").cached_tokens == 0


def own_kernel(cache, sequence):
    """Stores each token's keys in a form of its own. Returns all that the layer then sees."""
    with cache.step(sequence) as step:
        (pages,), ((first, tokens),) = step.map_layer(0), step.parts
        memory = [
            page and (ctypes.c_byte * page.size_bytes).from_address(page.address) for page in pages
        ]
        blocks = [each and np.frombuffer(each, "f").reshape(16, KV_HEADS, DIM) for each in memory]
        for position, token in enumerate(tokens, first):
            blocks[position // 16][position % 16] = TABLES[1][token]
        return np.concatenate([block for block in blocks if block is not None])


@pytest.mark.parametrize(("window", "first_seen"), [(None, 0), (20, 64)])
def test_pages_that_ones_own_kernel_wrote_are_hit_and_restored(tmp_path, window, first_seen):
    tiers = kvkeep.Tiers(disk_directory=tmp_path / "kv", disk_bytes="16MiB", timeout_seconds=20)
    for restored in ({}, {"disk": 96}):
        with open_cache(layout_of(sliding_window=window), tiers=tiers) as cache:
            if not restored:
                own_kernel(cache, cache.allocate(PROMPT))
            sequence = cache.allocate(PROMPT)
            assert (sequence.cached_tokens, sequence.restored_tokens) == (96, restored)
            seen = own_kernel(cache, sequence)[: 100 - first_seen]
            np.testing.assert_array_equal(seen, TABLES[1][first_seen:100])


def test_blocks_of_other_arithmetic_are_misses_and_the_log_says_so(tmp_path, caplog):
    tiers = kvkeep.Tiers(disk_directory=tmp_path / "kv", disk_bytes="16MiB")
    with open_cache(tiers=tiers, numerics_id="older") as cache:
        forward(cache, cache.allocate(PROMPT))
    assert not caplog.text
    with open_cache(tiers=tiers) as cache:
        assert cache.allocate(PROMPT).cached_tokens == 0
    assert "older" in caplog.text


def test_calibration_cuts_the_error_of_four_bits():
    layout = layout_of(kv_cache_dtype="int4")
    calibration = kvkeep.Calibration(layout, [kvkeep.Rope()])
    calibration.add(0, *(table[200:] for table in TABLES))

    def error(constants):
        cache = open_cache(layout, kv_constants=constants)
        return np.abs(forward(cache, cache.allocate(PROMPT)) - reference(PROMPT)).mean()

    assert error(calibration.finish()) < error(b"") / 2


def test_other_threads_run_during_attention():
    cache = open_cache(kv_cache_bytes="4MiB")
    rows = np.zeros((4000, KV_HEADS, DIM), "f")
    outputs = np.full_like(rows, np.nan)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Then this thread goes on only when the other lets go of the GIL.
    try:
        with cache.step(cache.allocate([0] * len(rows))) as step:
            step.append(0, rows, rows)
            calls, stop = [], threading.Event()

            def attend():
                while not stop.is_set() and len(calls) < 200:
                    calls.append(step.attend(0, rows, outputs))

            thread = threading.Thread(target=attend)
            thread.start()
            stop.set()
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert 0 < len(calls) < 200


def test_a_step_that_fails_or_finds_no_room_changes_nothing():
    cache = open_cache(kv_cache_bytes=layout_of().peak_bytes(160))
    sequence = cache.allocate(PROMPT)
    with pytest.raises(KeyError), cache.step(sequence):
        raise KeyError
    with pytest.raises(ValueError, match="layer 0 has not been appended"), cache.step(sequence):
        pass
    assert (sequence.computed_tokens, cache.stats().held_bytes) == (0, 0)
    forward(cache, sequence)
    other = cache.allocate(range(200, 300))
    with pytest.raises(errors.CacheFullError):
        cache.step(other)
    sequence.free()
    assert len(forward(cache, other)) == 100


KEYS = np.zeros((3, KV_HEADS, DIM), "f")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (KEYS.astype("d"), "keys must be of float32"),
        (KEYS[0], "keys must have 3 axes"),
        (KEYS[:2], r"\[3, 2, 32\], not \[2, 2, 32\]"),
        (KEYS[::-1], "negative strides"),
        (KEYS.repeat(2, axis=2)[..., ::2], "contiguous along the last axis"),
        (KEYS.tolist(), "supports DLPack"),
        (None, "keys must be"),
    ],
)
def test_a_bad_tensor_is_named(keys, message):
    cache = open_cache()
    with pytest.raises(errors.InvalidArgumentError, match=message):
        cache.step(cache.allocate([1, 2, 3])).append(0, keys, KEYS)


def test_outputs_must_be_writable():
    cache = open_cache()
    outputs = KEYS.copy()
    outputs.flags.writeable = False
    with cache.step(cache.allocate([1, 2, 3])) as step:
        step.append(0, KEYS, KEYS)
        with pytest.raises(errors.InvalidArgumentError, match="outputs must be a writable"):
            step.attend(0, KEYS, outputs)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: layout_of(kv_cache_dtype="int3"), 'kv_cache_dtype "int3" is not'),
        (lambda: layout_of(kv_heads=2**31 - 1), "impossible shape"),
        (lambda: layout_of(sliding_window=0), "impossible shape"),
        (lambda: layout_of(key_dim="64"), "key_dim must be a 32-bit integer"),
        (lambda: open_cache(kv_cache_bytes="1G"), "kv_cache_bytes is not a size"),
        (lambda: open_cache(kv_cache_bytes=-1), "must not be negative"),
        (lambda: open_cache(device="tpu"), "device must be"),
        (lambda: open_cache(cache_ttl_seconds=float("nan")), "cache_ttl_seconds must be"),
        (lambda: open_cache(model_identity=""), "model_identity is empty"),
        (lambda: open_cache().allocate([1.5]), "a token must be"),
        (lambda: open_cache().allocate("123"), "a token must be"),
        (lambda: open_cache().allocate(np.ones((1, 1), int)), "a token must be"),
        (lambda: open_cache().allocate([2**31]), "a token must be"),
        (lambda: open_cache().allocate([1], tenant=None), "tenant must be a string"),
        (lambda: open_cache().allocate([0] * 5000), "but kv_cache_bytes is 1048576"),
        (lambda: open_cache().step(open_cache().allocate([1])), "of this cache"),
        (lambda: (one := open_cache()).step(one.allocate([1])).map_layer(1), "layer must be from"),
        (lambda: kvkeep.Calibration(layout_of(), [kvkeep.Rope((1.0,), 31)]), "lie within"),
        (lambda: kvkeep.plan("llama-3-8b", gpu="H100", gpu_memory="8GiB"), "gpu, gpu_memory and"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        call()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_closed_cache_and_a_forked_process_get_errors():
    cache = open_cache()
    sequence = cache.allocate(PROMPT)
    step = cache.step(sequence)
    if (child := os.fork()) == 0:
        try:
            cache.allocate(PROMPT)
        except errors.UnavailableError:
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    cache.close()
    for call in (step.commit, sequence.fork, cache.stats):
        with pytest.raises(errors.UnavailableError, match="closed"):
            call()
    sequence.free()


def test_layout_and_plan_agree_with_the_worked_sizes():
    assert kvkeep.Layout.from_model("llama-3-70b").bytes_per_token == 327_680
    assert kvkeep.Layout.from_model("deepseek-v3").bytes_per_token == 70_272
    cards = {"gpu_memory": "80GiB", "gpus": 4, "weights": "140GiB", "headroom": 0.1}
    assert kvkeep.plan("llama-3-70b", context=4096, **cards)["max_users"] == 129

    config = {"model_type": "llama", "num_hidden_layers": 30, "hidden_size": 576}
    config |= {"num_attention_heads": 9, "num_key_value_heads": 3}
    layout = kvkeep.Layout.from_model(config)
    assert layout.bytes_per_token == kvkeep.plan(config, context=64)["bytes_per_token"] == 23_040
    assert layout.longest_sequence(layout.peak_bytes(2048)) == 2048
    assert kvkeep.Layout.from_model(config, "int4").bytes_per_token == 30 * 3 * 2 * 34
