"""What the engine costs beside the model, and what a server costs when it has nothing to do."""

import json
import time
from pathlib import Path

from servers import Server, prompt
from setting import BUILD, Setting, output_of, print_table
from tiering import disk_flags, settle, valkey

IDLE_SECONDS = 4  # Two rounds of the tiers' upkeep.


def _engine_shares(setting: Setting) -> None:
    command = [BUILD / "benchmarks/overheads_benchmark", setting.model, setting.threads]
    found = json.loads(output_of(*command))

    def row(label: str, name: str, *parts: str) -> list[object]:
        total = found[name]["total_s"]
        return [label, 1000 * total, *(100 * found[name][part] / total for part in parts)]

    rows = [
        row("Greedy", "greedy", "engine_s", "sampler_s"),
        row("Temperature 1", "random", "engine_s", "sampler_s"),
    ]
    columns = ["Step, ms", "Scheduling and cache, %", "Sampling, %"]
    print_table("256 sequences decoding after 512 tokens", columns, rows)
    rows = [
        row("With prefix caching", "caching", "engine_s"),
        row("Without", "no_caching", "engine_s"),
    ]
    print_table("Unique prompts of 512 tokens", ["Prompt, ms", "Scheduling and cache, %"], rows)
    added = found["caching"]["engine_s"] - found["no_caching"]["engine_s"]
    print(f"Prefix caching adds {100 * added / found['caching']['total_s']:.2g}%.\n")


def _cpu_seconds(server: Server) -> float:
    """Of the threads that are alive. The process's own total counts only whole ticks."""
    threads = Path(f"/proc/{server.process.pid}").glob("task/*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def _idle_cpu(setting: Setting) -> None:
    tiers = ["--ram-cache", "64MiB", *disk_flags(setting, "idle")]
    with (
        valkey() as url,
        setting.kvkeep(4096) as plain,
        setting.kvkeep(4096, *tiers, "--remote-cache", url) as tiered,
    ):
        servers = {"No tiers": plain, "RAM, disk and Valkey": tiered}
        for server in servers.values():
            server.complete(prompt("idle", 128), 4)
            settle(server)
        before = {label: _cpu_seconds(server) for label, server in servers.items()}
        time.sleep(IDLE_SECONDS)
        rows = [
            [label, 100 * (_cpu_seconds(server) - before[label]) / IDLE_SECONDS]
            for label, server in servers.items()
        ]
    print_table("Idle after a request", ["One core, %"], rows)


def overheads(setting: Setting) -> None:
    """The engine's share of a step and of a unique prompt, and the CPU use of an idle server."""
    _engine_shares(setting)
    _idle_cpu(setting)
