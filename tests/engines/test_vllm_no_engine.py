"""KvkeepTier in a program that makes vLLM's tiering manager or connector, and no engine."""

import contextlib
import uuid

import pytest
from harness import wait_for
from real_vllm import kvkeep_tier, save_tiny_llama
from vllm_core import CHUNK_BYTES, Driver

# isort: split
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1.kv_offload import config
from vllm.v1.kv_offload.base import LookupResult, ReqContext
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec

from kvkeep.errors import UnsupportedError
from kvkeep.store import MAX_VALUE_BYTES

KEYS = [bytes(36)]


def manager(model, options, size=CHUNK_BYTES, kv_type="bfloat16", rank=0, ranks=1):
    settings = config.OffloadingConfig(
        groups=(config.OffloadingGroupConfig(16, ("layer",), 0),),
        worker_kv_bytes_per_block=size // ranks,
        enable_kv_cache_events=False,
        extra_config={"cpu_bytes_to_use": size, "secondary_tiers": [kvkeep_tier(**options)]},
        engine_id=uuid.uuid4().hex,
        model=config.OffloadingModelConfig(str(model), kv_type),
        cache=config.OffloadingCacheConfig(16, 1),
        parallel=config.OffloadingParallelConfig(
            rank, ranks, ranks, ranks, 1, 1, 1, 0, 1, None, False
        ),
    )
    return TieringOffloadingSpec(settings).get_manager()


def begin(driver, name):
    driver.manager.on_new_request(context := ReqContext(name))
    return context


def hits_then_store(tiering_manager):
    with contextlib.closing(Driver(tiering_manager)) as driver:
        hits = driver.restore(KEYS, begin(driver, "reader"))
        driver.compute(KEYS, begin(driver, "writer"))
    return hits


def test_a_manager_knows_weights_kv_type_and_rank(tmp_path, disk):
    model = save_tiny_llama(tmp_path / "model")
    for settings in [{}, {"kv_type": "float16"}, {"ranks": 2}, {"ranks": 2, "rank": 1}]:
        assert [hits_then_store(manager(model, disk, **settings)) for _ in range(2)] == [0, 1]
    save_tiny_llama(model, seed=1)
    assert hits_then_store(manager(model, disk)) == 0


def test_a_model_with_no_files_needs_an_id(disk):
    with pytest.raises(UnsupportedError, match="'weights_id'"):
        manager("no/such-model", disk)
    named = [disk | {"weights_id": name} for name in ("one", "two", "one")]
    assert [hits_then_store(manager("no/such-model", options)) for options in named] == [0, 0, 1]


def test_a_chunk_may_be_larger_than_any_value(tiny_llama, disk):
    with contextlib.closing(Driver(manager(tiny_llama, disk, MAX_VALUE_BYTES + 4096))) as driver:
        driver.compute(KEYS, begin(driver, "writer"))
        assert driver.restore(KEYS, begin(driver, "reader")) == 1


def test_a_request_hits_what_it_missed_and_then_stored(tiny_llama, disk):
    with contextlib.closing(Driver(manager(tiny_llama, disk))) as driver:
        context = begin(driver, "request")
        wait_for(
            lambda: (
                not driver.step() and driver.manager.lookup(KEYS[0], context) is LookupResult.MISS
            )
        )
        driver.compute(KEYS, context)
        assert driver.restore(KEYS, context) == 1


@pytest.mark.parametrize(("enable_lora", "hits"), [(False, 1), (True, 0)])
def test_a_connectors_manager_serves_other_requests_if_none_can_have_an_adapter(
    start_core, tmp_path, disk, enable_lora, hits
):
    model = save_tiny_llama(tmp_path / "model")
    core = start_core(model, disk, enable_lora=enable_lora)
    settings, kv_cache = core.engine.vllm_config, core.engine.scheduler.kv_cache_config
    core.close()

    def start():
        connector = KVConnectorFactory.create_connector(
            settings, KVConnectorRole.SCHEDULER, kv_cache
        )
        return connector.scheduler.manager

    assert [hits_then_store(start()), hits_then_store(start())] == [0, hits]
    save_tiny_llama(model, seed=1)  # After the settings were made, but no worker has loaded it.
    assert hits_then_store(start()) == 0
