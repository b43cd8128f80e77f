"""`kvkeep replay` with a model and hardware, and with prices."""

import json

import pytest
from harness import LLAMA, cached, pool, run, tokens

PRICES = ["--input-price", 2.5, "--cached-price", 1.25, "--output-price", 10]
SPEEDS = ["--speed", "128,1000,1000", "--speed", "1024,1000,1000"]
H100 = ["--model", "llama-3-8b", "--gpu", "H100"]


@pytest.fixture
def trace(tmp_path):
    """Fifty requests, a second apart, of which all but the first hit 82% of 5,000 tokens."""
    path = tmp_path / "trace.jsonl"
    with path.open("w") as file:
        for n in range(50):
            ids = [*range(41), *range(100 * n + 41, 100 * n + 50)]
            line = {"timestamp": 1000 * n, "input_length": 5000, "output_length": 2}
            print(json.dumps(line | {"hash_ids": ids}), file=file)
    return path, "--block-size", 100, "--capacity-blocks", 100, "--policy", "lru"


def replay(*arguments):
    result = run("replay", *arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_the_cost_follows_from_the_hits_that_were_realised(trace):
    cost = replay(*trace, *PRICES)["results"][0]["cost"]
    assert cost["without_cache"] == pytest.approx(0.25 * 2.5 + 0.0001 * 10)
    assert cost["input_saving"] == pytest.approx(0.41 * 49 / 50)


def test_replicas_are_compared_and_labelled_as_simulated(trace, tmp_path):
    flags = [*H100, "--replicas", 3, "--kv-cache-memory", "1GiB", *PRICES]
    results = replay(*trace, *flags)["simulation"]["results"]
    assert [(r["routing"], r["shared_cache_bytes"] >> 30) for r in results] == [
        ("random", 0),
        ("prefix_aware", 0),
        ("random", 12),
        ("prefix_aware", 12),
    ]
    assert results[0]["hit_rate"] == pytest.approx(47 * 4096 / 250_000)
    assert results[1]["hit_rate"] == pytest.approx(49 * 4096 / 250_000)
    assert results[1]["cost"]["with_cache"] < results[0]["cost"]["with_cache"]
    text = run("replay", *trace, *flags, "--html", tmp_path / "page.html").stdout
    assert "Simulated serving" in text
    assert "Simulated serving" in (tmp_path / "page.html").read_text()


def test_the_smallest_memory_holds_one_request(trace):
    result = replay(*trace, *H100, "--ttft-target", "100ms")["simulation"]["results"][0]
    assert 5000 <= result["smallest_kv_cache_bytes"] / 131_072 <= 5250


def test_a_servers_log_gives_the_hits_that_the_server_had(serve, tmp_path):
    log = tmp_path / "requests.jsonl"
    server = serve(*pool(256), "--request-log", log)
    hits = [cached(server.complete(tokens(seed, 100), 4)) for seed in [1, 2, 1, 3, 4, 2, 4, 1]]
    server.stop()
    flags = ["--model", LLAMA, *pool(256), *SPEEDS, "--rate-scale", 0.001]
    simulation = replay(log, *flags)["simulation"]
    assert 0 < sum(hits) < 4 * 96
    assert simulation["results"][0]["hit_rate"] == sum(hits) / 800
    assert simulation["measured_ttft_ms"]["p95"] > 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--gpu", "H100"], "need --model"),
        (["--gpus", "4"], "need --model"),
        (["--kv-cache-dtype", "fp8"], "need --model"),
        (["--rate-scale", "2"], "need --model"),
        ([*H100, "--speed", "512,580,97"], "give --speed twice"),
        ([*H100, "--kv-cache-memory", "1MiB"], "less than one block"),
        (["--model", "llama-2-7b", "--gpu", "H100"], "context of 4096"),
        (["--input-price", 1], "--cached-price"),
    ],
)
def test_what_is_missing_is_named(trace, flags, cause):
    result = run("replay", *trace, *flags)
    assert (result.returncode, result.stdout) == (1, "")
    assert cause in result.stderr
