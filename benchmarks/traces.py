"""A real server with all three tiers on a scaled-down trace, beside what `replay` says of it."""

import dataclasses
import json
import math
import time
from pathlib import Path
from typing import Any

from servers import Server, percentile, prompt, wait_until
from setting import BUILD, Setting, output_of, print_table

# Hits depend on nothing that a model computes, so this is the tests' smallest.
MODEL = BUILD / "models/llama.gguf"
KV_BYTES_PER_TOKEN = 512
BLOCK_TOKENS = 16
BLOCK_BYTES = BLOCK_TOKENS * KV_BYTES_PER_TOKEN
LONGEST_BLOCKS = 64
POOL_BLOCKS = LONGEST_BLOCKS + 4  # A server's pool must hold the request that runs.
RAM_BLOCKS = POOL_BLOCKS
DISK_BLOCKS = 4 * POOL_BLOCKS
SECONDS = 120
TIERS = ("pool", "ram", "disk")

type Line = dict[str, Any]


def _scaled(trace: Path) -> list[Line]:
    """One block for each few of the trace's, and the longest tenth of the prompts cut short.

    The model calls no tool, so how a reply ended is left out.
    """
    lines = [json.loads(text) for text in trace.read_text().splitlines() if text.strip()]
    lines.sort(key=lambda line: line["timestamp"])
    step = math.ceil(percentile((len(line["hash_ids"]) for line in lines), 0.9) / LONGEST_BLOCKS)
    first, last = lines[0]["timestamp"], lines[-1]["timestamp"]
    return [
        {
            "timestamp": (line["timestamp"] - first) / max(last - first, 1) * SECONDS * 1000,
            "input_length": len(ids) * BLOCK_TOKENS + 1,  # The last token is never a hit.
            "output_length": 1,
            "hash_ids": ids,
        }
        for line in lines
        if (ids := line["hash_ids"][step - 1 :: step][:LONGEST_BLOCKS])
    ]


def _play(server: Server, lines: list[Line]) -> float:
    """One request at a time, each at its own time or later. Returns the seconds that it took."""
    blocks = {each: prompt(str(each), BLOCK_TOKENS) for line in lines for each in line["hash_ids"]}
    start = time.perf_counter()
    for line in lines:
        tokens = [token for each in line["hash_ids"] for token in blocks[each]]
        time.sleep(max(0, start + line["timestamp"] / 1000 - time.perf_counter()))
        server.post("/v1/completions", {"prompt": [*tokens, 1], "max_tokens": 1, "temperature": 0})
    return time.perf_counter() - start


def _row(name: str, hits: dict[str, int], input_tokens: int, written_blocks: int) -> list[object]:
    shares = [hits[tier] / input_tokens for tier in TIERS]
    return [name, *(f"{share:.4f}" for share in (sum(shares), *shares)), written_blocks]


def _replayed(name: str, trace: Path, policy: str, disk_blocks: int) -> list[object]:
    sizes = ["--capacity-blocks", POOL_BLOCKS, "--ram-blocks", RAM_BLOCKS]
    sizes += ["--disk-blocks", disk_blocks, "--block-size", BLOCK_TOKENS]
    command = [BUILD / "kvkeep", "replay", trace, *sizes, "--policy", policy, "--json"]
    report = json.loads(output_of(*command))
    (result,) = report["results"]
    tokens = report["trace"]["input_tokens"]
    return _row(name, result["hit_tokens_by_tier"], tokens, result["disk_written_blocks"])


def replayed(setting: Setting) -> None:
    """A server's hits on --trace in its pool, RAM and disk, beside those that `replay` gives."""
    assert setting.trace
    lines = _scaled(setting.trace)
    scaled, log = setting.scratch / "scaled.jsonl", setting.scratch / "replayed.jsonl"
    scaled.write_text("".join(json.dumps(line) + "\n" for line in lines))
    flags: list[object] = ["--request-log", log, "--ram-cache", RAM_BLOCKS * BLOCK_BYTES]
    flags += ["--disk-cache", setting.scratch / "replayed"]
    flags += ["--disk-cache-size", DISK_BLOCKS * BLOCK_BYTES]
    # So small a model computes a block sooner than a disk reads it, and would rather do that.
    flags += ["--cache-timeout", "10s"]
    tiny = dataclasses.replace(
        setting, model=MODEL, threads=1, kv_bytes_per_token=KV_BYTES_PER_TOKEN, state_room_bytes=0
    )
    with tiny.kvkeep(POOL_BLOCKS * BLOCK_TOKENS, *flags, warm_up=False) as server:
        seconds = _play(server, lines)
        # A disk that has made room for a batch, and not yet written it, would seem smaller.
        wait_until(lambda: server.metrics()("kvkeep_tier_pending_blocks", "disk") == 0)
        metrics = server.metrics()

    def on_disk(figure: str) -> int:
        return int(metrics(f"kvkeep_tier_{figure}", "disk"))

    logged = [json.loads(text) for text in log.read_text().splitlines()]
    hits = {tier: sum(line["cached_tokens_by_tier"][tier] for line in logged) for tier in TIERS}
    input_tokens = sum(line["prompt_tokens"] for line in logged)
    disk_blocks = on_disk("bytes") // BLOCK_BYTES  # Its size covers its index too.
    print(
        f"{len(lines):,} requests in {seconds:.0f} s, on {POOL_BLOCKS}, {RAM_BLOCKS} and "
        f"{disk_blocks} blocks. The disk evicted {on_disk('evictions_total'):,}, was passed "
        f"over for {on_disk('bypassed_total'):,} and lost {on_disk('unwritten_total'):,}.\n"
    )
    rows = [
        _row("serve", hits, input_tokens, on_disk("written_bytes_total") // BLOCK_BYTES),
        _replayed("replay of its request log", log, "default", disk_blocks),
        _replayed("replay of the scaled trace", scaled, "default", disk_blocks),
        _replayed("The same under LRU", scaled, "lru", disk_blocks),
    ]
    print_table("", ["Hit rate", "Pool", "RAM", "Disk", "Blocks written"], rows)
