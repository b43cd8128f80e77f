"""What the RAM, disk and remote tiers give, and what they cost."""

import contextlib
import os
import re
import secrets
import statistics
import subprocess
import time
from collections.abc import Iterator

from servers import HOST, Server, concurrently, free_port, percentile, prompt, wait_until
from setting import Setting, print_table

DOCUMENT_TOKENS = 2048
DOCUMENTS = 12
POOL_TOKENS = 2304  # The documents take 10.7 times this.
WARM_ROUNDS = 5


def disk_flags(setting: Setting, name: str) -> list[object]:
    key_file = setting.scratch / "key"
    if not key_file.exists():
        key_file.write_text(secrets.token_hex(32))
    folder = setting.scratch / name
    return ["--cache-key-file", key_file, "--disk-cache", folder, "--disk-cache-size", "2GiB"]


def settle(server: Server) -> None:
    """Waits for writes, and for compute threads to stop spinning."""
    time.sleep(0.3)
    wait_until(lambda: server.metrics()("kvkeep_tier_pending_blocks") == 0)


def _ask(server: Server, document: int, question: str) -> float:
    tokens = prompt(f"document {document}", DOCUMENT_TOKENS) + prompt(question, 16)
    return server.complete(tokens, 1).ttft


def disk(setting: Setting) -> None:
    """One client and a working set ten times the pool, with and without a disk tier, in turns."""
    with (
        setting.kvkeep(POOL_TOKENS) as plain,
        setting.kvkeep(POOL_TOKENS, *disk_flags(setting, "disk")) as tiered,
    ):
        cold: dict[Server, list[float]] = {plain: [], tiered: []}
        for document in range(DOCUMENTS):
            for server in [plain, tiered] if document % 2 else [tiered, plain]:
                cold[server].append(_ask(server, document, "first"))
                settle(server)
        warm = {plain: [_ask(plain, document, "again") for document in range(DOCUMENTS)]}
        settle(plain)
        questions = range(WARM_ROUNDS * DOCUMENTS)
        warm[tiered] = [_ask(tiered, i % DOCUMENTS, f"question {i}") for i in questions]
        metric = tiered.metrics()
    rows = [
        [label, *(1000 * percentile(times, share) for times, share in figures)]
        for label, server in [("No tier", plain), ("Disk", tiered)]
        for figures in [[(cold[server], 0.5), (warm[server], 0.5), (warm[server], 0.95)]]
    ]
    print_table("TTFT, ms", ["Cold p50", "Warm p50", "Warm p95"], rows)

    restore = metric("kvkeep_tier_hit_bytes_total") / metric("kvkeep_tier_load_seconds_total")
    costs = [ours / base for ours, base in zip(cold[tiered], cold[plain], strict=True)]
    p95 = percentile(warm[tiered], 0.95)
    ratios: list[list[object]] = [
        ["Warm p95, no tier over disk", percentile(warm[plain], 0.95) / p95],
        ["Warm p95 over p50, disk", p95 / percentile(warm[tiered], 0.5)],
        ["Cold, disk over no tier: median of pairs", f"{statistics.median(costs):.3f}"],
        ["The same: least and most", f"{min(costs):.3f}, {max(costs):.3f}"],
        ["Restores, GB/s", restore / 1e9],
    ]
    print_table("Disk tier", ["Figure"], ratios)


def _revisit(server: Server) -> list[object]:
    def document(number: int) -> list[int]:
        return prompt(f"document {number % 12}", 1024)

    concurrently(lambda i: server.complete(document(i), 1), range(12), 4)
    replies = concurrently(
        lambda i: server.complete(document(i) + prompt(str(i), 16), 8), range(24), 4
    )
    waits = [1000 * reply.ttft for reply in replies]
    return [percentile(waits, 0.5), percentile(waits, 0.95)]


def cliff(setting: Setting) -> None:
    """Twelve 1,024-token documents are revisited, four at a time, in a pool of 5,120 tokens."""
    servers = {
        "kvkeep, disk": setting.kvkeep(5120, *disk_flags(setting, "cliff")),
        "kvkeep, RAM": setting.kvkeep(5120, "--ram-cache", "1GiB"),
    } | {label: setting.peer(label) for label in setting.peers}
    rows = []
    for label, start in servers.items():
        with start as server:
            rows.append([label, *_revisit(server)])
    print_table("Revisits", ["p50 TTFT, ms", "p95 TTFT, ms"], rows)


@contextlib.contextmanager
def valkey(*flags: object) -> Iterator[str]:
    port = str(free_port())
    command = ["valkey-server", "--bind", HOST, "--port", port, "--save", "", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            ping = ["valkey-cli", "-h", HOST, "-p", port, "PING"]
            wait_until(lambda: b"PONG" in subprocess.run(ping, capture_output=True).stdout)
            yield f"redis://{HOST}:{port}"
        finally:
            process.terminate()


def restart(setting: Setting) -> None:
    """The very first request of a new process, on blocks that another one computed."""
    tokens = prompt("document", DOCUMENT_TOKENS + 1)
    rows: list[list[object]] = []

    def first_request(label: str, *flags: object) -> str:
        with setting.kvkeep(4096, *flags, warm_up=False) as server:
            reply = server.complete(tokens, 1)
            rows.append([label, reply.cached, 1000 * reply.ttft])
            return str(re.findall(r"fingerprint: (\w+)", server.log())[0])

    with valkey() as url:
        on_disk = disk_flags(setting, "restart")
        remote = [*on_disk[:2], "--remote-cache", url]
        adopt = ["--numerics-id", first_request("Cold", *on_disk, *remote)]
        first_request("After a restart", *on_disk)
        first_request("A second server, through Valkey", *remote)
        if os.uname().machine == "x86_64":
            first_request("On SSE2, from disk", *on_disk, *adopt, "--instruction-set", "SSE2")
            first_request("On SSE2, through Valkey", *remote, *adopt, "--instruction-set", "SSE2")
    print_table("First request", ["Cached tokens", "TTFT, ms"], rows)
