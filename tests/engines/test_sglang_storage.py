"""The back end under SGLang's controller: restarts, ranks, faults, clearing and metrics."""

import contextlib
import json
import signal
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch
from harness import wait_for
from prometheus_client import REGISTRY
from real_sglang import PAGE, PROMPT, extra_config, host_pool, mha, mla, slots
from real_vllm import save_tiny_llama
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageExtraInfo
from sglang.srt.observability.metrics_collector import StorageMetricsCollector

from kvkeep.errors import InvalidArgumentError
from kvkeep.store import Outcome

ALL = len(PROMPT)


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*"))


@contextlib.contextmanager
def stalled(daemon):
    daemon.interrupt(signal.SIGSTOP)
    try:
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("options", [{}, {"interface_v1": 0}], ids=["zero-copy", "plain"])
def test_a_prompt_hits_after_a_restart(sglang, options):
    rank = sglang.rank(options=sglang.options | options)
    assert rank.prefetch() == 0
    assert rank.back_up() == ALL
    sglang.stop()

    rank = sglang.rank(options=sglang.options | options)
    rank.backend.batch_get_v1 = Mock(wraps=rank.backend.batch_get_v1)
    assert rank.prefetch() == ALL
    assert rank.prefetch([*PROMPT[: 2 * PAGE], *[7] * PAGE]) == 2 * PAGE
    assert rank.backend.batch_get_v1.called == (not options)


def test_prefix_keys_tie_new_pages_to_their_conversation(sglang):
    rank = sglang.rank()
    assert rank.back_up(PROMPT[: 3 * PAGE]) == 3 * PAGE
    keys = rank.keys()
    store = rank.backend._client._store = Mock(wraps=rank.backend._client._store)

    def pages_given_to(method):
        return [key.partition("/")[0] for key in method.call_args.args[0]]

    after_two = HiCacheStorageExtraInfo(prefix_keys=keys[:2])
    assert rank.backend.batch_exists(keys[2:], after_two) == 1
    assert pages_given_to(store.lookup) == keys[1:]

    after_three = HiCacheStorageExtraInfo(prefix_keys=keys[:3])
    assert rank.backend.batch_set_v1(keys[3:], slots(rank.pool, 0), after_three) == [True]
    assert pages_given_to(store.renew) == keys
    assert rank.backend.batch_exists(keys[2:], after_two) == 2
    assert rank.backend.batch_exists(keys, HiCacheStorageExtraInfo(prefix_keys=["lost"])) == 4


def test_the_documented_flags_pass_through_sglangs_own_parser(sglang, tmp_path):
    adapter = save_tiny_llama(tmp_path / "adapter")
    flags = [
        *("--model-path", str(sglang.model), "--device", "cpu", "--lora-paths", f"a={adapter}"),
        *("--enable-hierarchical-cache", "--page-size", "64"),
        *("--hicache-storage-backend", "dynamic"),
        *("--hicache-storage-backend-extra-config", json.dumps(extra_config(**sglang.options))),
    ]
    assert sglang.rank(flags=flags).back_up() == ALL
    sglang.stop()
    assert sglang.rank(flags=[*flags, "--port", "1234"]).prefetch() == ALL
    sglang.stop()
    save_tiny_llama(adapter, seed=1)
    assert sglang.rank(flags=flags).prefetch() == 0


FACTORY_ALONE = """
import json, sys, torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.storage import StorageBackendFactory

packages = lambda: {name.partition(".")[0] for name in sys.modules} - sys.stdlib_module_names
before = packages()
config = HiCacheStorageConfig(0, 1, 0, 1, 0, 1, False, False, True, sys.argv[1])
config.extra_config = json.loads(sys.argv[2])
backend = StorageBackendFactory.create_backend("dynamic", config, None)
assert backend.set("a", torch.ones(8)) and backend.get("a", torch.zeros(8)).all()
assert packages() - before == {"kvkeep"}, packages() - before
"""


@pytest.mark.slow
def test_it_needs_no_package_that_sglangs_factory_does_not(sglang):
    options = json.dumps(extra_config(**sglang.options))
    subprocess.run([sys.executable, "-c", FACTORY_ALONE, sglang.model, options], check=True)


def test_flipped_bytes_are_a_miss_and_the_pages_can_be_written_again(sglang):
    sglang.rank().back_up()
    sglang.stop()
    for file in sglang.folder.glob("*data*"):
        content = bytearray(file.read_bytes())
        content[100::4096] = bytes(byte ^ 1 for byte in content[100::4096])
        file.write_bytes(content)
    rank = sglang.rank()
    assert rank.prefetch() == 0
    rank.back_up()
    assert rank.prefetch() == ALL


@pytest.mark.parametrize(
    ("settings", "places"),
    [
        ({"tp_size": 2, "pp_size": 2}, [{"rank": rank} for rank in range(4)]),
        ({"tp_size": 2, "pool": mla}, [{"rank": 0}, {"rank": 1}]),
        ({"dp_size": 2}, [{"dp_rank": 0}, {"dp_rank": 1}]),
        ({"tp_size": 2, "attn_dp_size": 2}, [{"rank": rank, "dp_rank": rank} for rank in (0, 1)]),
        ({"tp_size": 2, "attn_cp_size": 2}, [{"rank": 0}, {"rank": 1}]),
        ({"tp_size": 4, "nnodes": 2}, [{"rank": 2}, {"rank": 3}]),
    ],
    ids=["tp-pp", "mla", "dp", "attention-dp", "cp", "second-host"],
)
def test_the_ranks_of_a_host_divide_a_folder(sglang, settings, places):
    for rank in [sglang.rank(**settings, **place) for place in places]:
        assert rank.back_up() == ALL
    sglang.stop()
    assert len(list(sglang.folder.iterdir())) == len(places)
    for place in places:
        assert sglang.rank(**settings, **place).prefetch() == ALL


def test_all_ranks_together_keep_the_limit_and_so_does_a_start_with_fewer(sglang):
    limit, page = 16 << 20, torch.ones(256 << 10, dtype=torch.uint8)
    options = sglang.options | {"disk_cache_size": limit}

    def overfill(ranks):
        for rank in range(ranks):
            backend = sglang.backend(options=options, tp_size=ranks, tp_rank=rank)
            for key in range(2 * limit // ranks // len(page)):
                backend.set(str(key), page)
        sglang.stop()
        return bytes_in(sglang.folder)

    assert limit * 0.7 < overfill(4) <= limit
    assert limit * 0.7 < overfill(3) <= limit
    (sglang.folder / "other").write_bytes(bytes(limit // 2))
    with pytest.raises(InvalidArgumentError, match=r"other': empty the folder, or name another"):
        overfill(3)


def test_a_share_that_holds_no_page_stops_the_start(sglang):
    pool = host_pool(mha(page_size=256, heads=8, head_dim=128))
    options = sglang.options | {"disk_cache_size": "8MiB"}
    assert sglang.backend(pool, options).batch_set_v1(["a"], slots(pool, 0)) == [True]
    with pytest.raises(InvalidArgumentError, match="disk_cache_size"):
        sglang.backend(pool, options | {"disk_cache": sglang.folder / "shared"}, tp_size=4)


def test_a_killed_store_is_a_miss_until_it_is_back(sglang, daemon):
    rank = sglang.rank(options=daemon.options)
    rank.back_up()
    with daemon.client() as store:
        store.flush()
    daemon.interrupt(signal.SIGKILL)
    assert (rank.prefetch(), rank.back_up(PROMPT[::-1])) == (0, 0)
    daemon.start()
    wait_for(lambda: rank.prefetch() == ALL)


def test_an_absent_store_is_a_miss(sglang, tmp_path):
    rank = sglang.rank(options={"socket": str(tmp_path / "absent")})
    assert (rank.back_up(), rank.prefetch()) == (0, 0)
    assert rank.controller.dead_storage_workers() == []


def test_the_schedulers_calls_return_while_the_store_is_stalled(sglang, daemon):
    rank = sglang.rank(options=daemon.options, metrics=True)
    rank.back_up()
    assert rank.prefetch() == ALL
    from_scheduler = HiCacheStorageExtraInfo(extra_info={"request_id": "__storage_hit_query__"})
    wait_for(lambda: rank.backend.batch_exists(rank.keys(), from_scheduler) == 4)
    with stalled(daemon):
        assert rank.backend.batch_exists(rank.keys(), from_scheduler) == 0
        assert rank.backend.get_stats().backup_pgs == [4]
        assert rank.controller.clear_storage_backend()
        assert rank.prefetch() == 0
    other = sglang.rank(options=daemon.options)
    wait_for(lambda: other.prefetch() == 0)


def test_clear_erases_sglangs_pages_and_no_others(sglang, daemon):
    rank = sglang.rank(options=daemon.options)
    with daemon.client() as store:
        assert store.write(["key"], [b"value"]).result() == [Outcome.OK]
        rank.back_up()
        assert rank.prefetch() == ALL
        assert rank.controller.clear_storage_backend()
        assert rank.prefetch() == 0
        assert rank.back_up(PROMPT[:PAGE]) == PAGE
        assert rank.prefetch() == PAGE
        assert store.lookup(["key"]).result() == [Outcome.OK]


def test_cleared_pages_stay_gone_after_a_restart(sglang):
    pool = host_pool(mha())
    assert sglang.backend(pool).batch_set_v1(["a"], slots(pool, 0)) == [True]
    sglang.stop()
    backend = sglang.backend(pool)
    assert backend.exists("a")
    backend.clear()
    sglang.stop()
    assert not sglang.backend(pool).exists("a")


def test_batches_and_misses_reach_sglangs_metrics(sglang):
    def sample(name, **labels):
        return REGISTRY.get_sample_value(f"sglang:{name}", labels) or 0

    def absent():
        return sample("kvkeep_values_total", operation="lookup", outcome="absent")

    rank, absent_before = sglang.rank(metrics=True), absent()
    assert (rank.prefetch(), rank.back_up(), rank.prefetch(PROMPT[:PAGE])) == (0, ALL, PAGE)
    collector = StorageMetricsCollector({"storage_backend": "dynamic"})
    for _ in range(2):  # A batch is reported once.
        collector.log_storage_metrics(rank.backend.get_stats())
    assert sample("backup_pgs_sum", **collector.labels) == 4
    assert sample("prefetch_pgs_sum", **collector.labels) == 1
    assert sample("prefetch_bandwidth_sum", **collector.labels) > 0
    assert absent() - absent_before == 4
