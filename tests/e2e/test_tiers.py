"""The disk and RAM tiers through the real program, with restarts, kills and damage."""

import random
import resource
import signal
import subprocess
import time

import pytest
from harness import (
    BLOCK,
    COMPUTED,
    MODELS,
    PREEMPTIONS,
    Server,
    cached,
    pool,
    run,
    tier,
    together,
    tokens,
    wait_for,
)

MIB = 1 << 20
PROMPT = tokens(1, 1001)


def disk(folder, size="64MiB"):
    return "--disk-cache", folder, "--disk-cache-size", size, "--cache-timeout", "1m"


def folder_bytes(folder):
    """The larger of its apparent and its allocated size."""
    sizes = (subprocess.run(["du", how, folder], capture_output=True) for how in ("-sb", "-sB1"))
    return max(int(size.stdout.split()[0]) for size in sizes)


@pytest.mark.parametrize("name", ["ram", "disk"])
def test_evicted_prompts_come_back_with_the_same_bits(serve, cold, tmp_path, name):
    server = serve(*pool(1024), *(disk(tmp_path) if name == "disk" else ("--ram-cache", "16MiB")))
    for expected in (0, 992):
        for document in range(4):
            assert server.ask_like(cold, tokens(document, 1001)) == expected
    assert server.metrics()[tier("hits_total", name)] >= 4 * 60


def test_a_prefix_is_found_partly_in_the_pool_and_partly_on_disk(serve, cold, tmp_path):
    server = serve(*pool(4096), *disk(tmp_path))
    server.complete(tokens(1, 4001), 1)
    server.complete(tokens(2, 3080), 1)
    assert server.ask_like(cold, tokens(1, 4001)) == 4000
    assert server.metrics()[tier("hits_total", "disk")] == (4000 - 1008) // BLOCK


@pytest.mark.parametrize("name", ["ram", "disk"])
def test_a_preempted_request_is_swapped_and_not_recomputed(serve, cold, tmp_path, name):
    server = serve(*pool(2048), *(disk(tmp_path) if name == "disk" else ("--ram-cache", "16MiB")))
    prompts = [tokens(user, 600 + user) for user in range(4)]
    reply = server.complete(prompts, 600, logprobs=1)
    assert reply["choices"] == cold.complete(prompts, 600, logprobs=1)["choices"]
    metrics = server.metrics()
    assert metrics[PREEMPTIONS] > 0
    assert metrics[tier("hits_total", name)] > 0
    assert metrics[COMPUTED] == sum(len(prompt) + 599 for prompt in prompts)


def test_the_cache_outlives_a_restart_and_another_model(cold, tmp_path):
    with Server(*disk(tmp_path)) as server:
        server.complete(PROMPT, 1)
        server.stop()
    with Server(*disk(tmp_path), model=MODELS / "qwen2.gguf") as server:
        assert cached(server.complete(PROMPT, 1)) == 0
        server.stop()
    with Server(*disk(tmp_path)) as server:
        assert cached(server.complete(PROMPT, 1)) == 992
        assert server.wait_until_written()[tier("written_bytes_total", "disk")] == 0
        assert server.ask_like(cold, PROMPT) == 992


def test_an_idle_server_has_nothing_to_lose_to_sigkill(cold, tmp_path):
    with Server(*disk(tmp_path)) as server:
        server.complete(PROMPT, 1)
        server.wait_until_written()
    with Server(*disk(tmp_path)) as server:
        assert server.ask_like(cold, PROMPT) == 992


def test_sigkill_during_writes_leaves_only_right_answers(cold, tmp_path):
    hits = 0
    for attempt in range(4):
        prompts = [tokens(10 * attempt + i, 2000) for i in range(6)]
        with Server(*disk(tmp_path)) as server:
            call = server.send("/v1/completions", {"prompt": prompts, "max_tokens": 1})
            server.wait_for_metrics(lambda found: found[tier("written_bytes_total", "disk")] > MIB)
        call.close()
        with Server(*disk(tmp_path)) as server:
            hits += sum(server.ask_like(cold, prompt) for prompt in prompts[:3])
    assert hits > 0


def truncate(files):
    for path in files:
        path.write_bytes(path.read_bytes()[: path.stat().st_blocks * 512 // 3])


def zero(files):
    for path in files:
        path.write_bytes(bytes(path.stat().st_size))


def flip_bits(files):
    for path in files:
        content = bytearray(path.read_bytes())
        for at in random.Random(1).sample(range(len(content)), len(content) // 2000):
            content[at] ^= 1
        path.write_bytes(content)


def swap(files):
    contents = [path.read_bytes() for path in files]
    for path, content in zip(files, contents[1:] + contents[:1], strict=True):
        path.write_bytes(content)


@pytest.mark.parametrize("damage", [truncate, zero, flip_bits, swap])
def test_damaged_files_are_counted_misses_and_then_heal(cold, tmp_path, damage):
    with Server(*disk(tmp_path, "4MiB")) as server:
        server.complete(PROMPT, 1)
        server.stop()
    damage(sorted(path for path in tmp_path.rglob("*") if path.is_file()))
    with Server(*disk(tmp_path, "4MiB")) as server:
        assert server.ask_like(cold, PROMPT) < 992
        assert server.metrics()[tier("errors_total", "disk")] > 0
        server.stop()
    with Server(*disk(tmp_path, "4MiB")) as server:
        # Damage is found by reading, so a block behind a gap heals only on a later request.
        wait_for(
            lambda: server.post("/reset_prefix_cache") and server.ask_like(cold, PROMPT) == 992
        )


def test_a_full_disk_fails_no_request(serve, cold, tmp_path):
    server = serve(*pool(1024), *disk(tmp_path))
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (100_000, 100_000))
    for document in range(3):
        server.ask_like(cold, tokens(document, 1001))
    server.wait_for_metrics(lambda found: found[tier("unwritten_total", "disk")] > 0)
    server.ask_like(cold, tokens(0, 1001))


def test_the_folder_keeps_to_its_limit_and_to_its_own_files(tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_bytes(b"mine" * 50_000)
    written = 0
    for start, model in enumerate(["llama", "qwen2", "llama"]):
        with Server(*disk(tmp_path, "4MiB"), model=MODELS / f"{model}.gguf") as server:
            for document in range(16):
                server.complete(tokens(100 * start + document, 1001), 1)
                assert folder_bytes(tmp_path) <= 4 * MIB
            written += server.wait_until_written()[tier("written_bytes_total", "disk")]
    assert written >= 5 * 4 * MIB
    assert folder_bytes(tmp_path) > 3 * MIB
    with Server(*disk(tmp_path, "2MiB")) as server:
        assert folder_bytes(tmp_path) <= 2 * MIB
        # Shrinking drops whole files, so which of the recent documents stay depends on their place.
        assert any(cached(server.complete(tokens(seed, 17), 1)) for seed in range(208, 216))
    assert notes.read_bytes() == b"mine" * 50_000


def test_a_second_server_on_a_folder_says_why_not(serve, tmp_path):
    serve(*disk(tmp_path))
    second = run("serve", MODELS / "llama.gguf", "--port", 0, *disk(tmp_path))
    assert second.returncode == 1
    assert "another" in second.stderr
    assert str(tmp_path) in second.stderr


def test_the_write_rate_holds_blocks_back(serve, tmp_path):
    start = time.monotonic()
    server = serve(*disk(tmp_path), "--disk-cache-write-rate", "8KiB")
    server.complete(tokens(1, 8000), 1)
    written = tier("written_bytes_total", "disk")
    metrics = server.wait_for_metrics(lambda found: found[written] > 0)
    assert metrics[written] <= 8192 * (time.monotonic() - start + 2)
    assert metrics[tier("pending_blocks", "disk")] > 0


def test_the_ttl_empties_every_tier_of_an_idle_server(serve, tmp_path):
    server = serve(*pool(1024), *disk(tmp_path), "--ram-cache", "8MiB", "--cache-ttl", "1s")
    written = [tier("written_bytes_total", name) for name in ("ram", "disk")]
    while not all(server.metrics()[name] for name in written):
        together(lambda document: server.complete(tokens(document, 1001), 1), range(3))
    kept = ["kvkeep_kv_cache_bytes/cached", tier("bytes", "ram"), tier("bytes", "disk")]
    server.wait_for_metrics(lambda found: not any(found[name] for name in kept))
    assert cached(server.complete(tokens(0, 1001), 1)) == 0


@pytest.mark.parametrize("dtype", ["f16", "int8"])
def test_another_instruction_set_misses_until_it_adopts_the_fingerprint(tmp_path, dtype):
    flags = *disk(tmp_path), "--kv-cache-dtype", dtype
    with Server(*flags) as server:
        server.complete([PROMPT, tokens(2, 1001)], 1)
        fingerprint = server.fingerprint()
        server.stop()
    if "SSE2" not in run("serve", "--help").stdout or "SSE2" in server.last_log:
        pytest.skip("this machine has one instruction set")
    with Server(*flags, "--instruction-set", "sse2") as server:
        assert cached(server.complete(PROMPT, 1)) == 0
        wait_for(lambda: f"another numerics fingerprint ({fingerprint})" in server.log())
    adopt = "--numerics-id", fingerprint.upper()
    with Server(*flags, "--instruction-set", "sse2", *adopt) as server:
        assert cached(server.complete(tokens(2, 1001), 1)) == 992


def test_sigint_flushes_too(tmp_path):
    with Server(*disk(tmp_path)) as server:
        server.complete(tokens(1, 8001), 1)
        server.stop(signal.SIGINT)
    with Server(*disk(tmp_path)) as server:
        assert cached(server.complete(tokens(1, 8001), 1)) == 8000


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--disk-cache", "folder"], "--disk-cache-size"),
        (["--disk-cache-size", "1GiB"], "go together"),
        (["--disk-cache-write-rate", "1MB"], "needs --disk-cache"),
        (["--remote-cache", "redis://127.0.0.1:1"], "--cache-key-file"),
        (["--remote-cache", "http://:hunter2@127.0.0.1", "--cache-key-file", "key"], "redis://"),
        (["--ram-cache", "1MiB", "--no-enable-prefix-caching"], "nothing to keep"),
        (["--ram-cache", "1000TiB"], "may use"),
        (["--cache-ttl", "soon"], "is not a time"),
        (["--numerics-id", "avx2"], "12 hexadecimal digits"),
    ],
)
def test_a_bad_tier_flag_is_refused_before_the_model_is_read(flags, message):
    result = run("serve", "absent.gguf", "--port", 0, *flags)
    assert result.returncode != 0
    assert message in result.stderr
    assert "hunter2" not in result.stderr
