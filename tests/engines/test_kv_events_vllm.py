"""The server's KV events and their flag, as real vLLM's own types read them."""

import dataclasses

import msgspec
import vllm_cpu_shim  # noqa: F401
from harness import Server, pool, tokens
from kv_subscriber import Subscriber, events_flag
from vllm.config.kv_events import KVEventsConfig
from vllm.distributed import kv_events


def test_every_field_of_the_config_is_taken_and_every_batch_decodes():
    config = KVEventsConfig(True, endpoint="tcp://*:0", replay_endpoint="tcp://*:0")
    fields = {name: value for name, value in dataclasses.asdict(config).items() if name[0] != "_"}
    flags = *pool(64), "--ram-cache", "1MiB", *events_flag(**fields)
    with Server(*flags) as server, Subscriber(server) as router:
        for seed in range(2):
            server.complete(tokens(seed, 50), 1)
        router.wait_for(lambda: router.hit(tokens(1, 50)) == 48)
        payloads = router.replay(0).values()

    seen = set()
    for payload in payloads:
        batch = msgspec.msgpack.decode(payload, type=kv_events.KVEventBatch)
        # Nothing was passed over as unknown, and nothing that vLLM would send is missing.
        again = msgspec.msgpack.encode(batch)
        assert msgspec.msgpack.decode(again) == msgspec.msgpack.decode(payload)
        seen |= {(type(event), getattr(event, "medium", None)) for event in batch.events}
    assert seen == {
        (kv_events.AllBlocksCleared, None),
        (kv_events.BlockStored, kv_events.MEDIUM_GPU),
        (kv_events.BlockStored, kv_events.MEDIUM_CPU),
        (kv_events.BlockRemoved, kv_events.MEDIUM_GPU),
    }
