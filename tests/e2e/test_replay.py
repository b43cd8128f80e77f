"""`kvkeep replay`, and the eviction and retention of a running server."""

import json

import pytest
from harness import COMPLETIONS, MODELS, Server, cached, pool, run, tokens

RETAINED = "kvkeep_kv_cache_retained_bytes"


@pytest.fixture
def trace(tmp_path):
    """Three prompts of two blocks, twice in turn."""
    path = tmp_path / "<i>.jsonl"
    lines = (
        {"timestamp": n, "input_length": 1000, "output_length": 1, "hash_ids": [n % 3, 9]}
        for n in range(6)
    )
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def results(*arguments):
    result = run("replay", *arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["results"]


def test_hit_rates_are_given_for_each_size_and_policy(trace):
    found = results(trace, "--capacity-blocks", "4, 5", "--policy", "LRU,optimal")
    assert [(r["policy"], r["capacity_blocks"], r["hit_rate"]) for r in found] == [
        ("lru", 4, 0),
        ("optimal", 4, 2000 / 6000),
        ("lru", 5, 3 * 512 / 6000),
        ("optimal", 5, 2512 / 6000),
    ]


def test_tiers_are_given_in_blocks_or_in_a_models_bytes(trace):
    sizes = ["--capacity-blocks", 2, "--ram-blocks", "2,4", "--disk-blocks", 6]
    lru, optimal, larger, _ = results(trace, *sizes, "--policy", "lru,optimal")
    assert lru["hit_tokens_by_tier"] == {"pool": 0, "ram": 0, "disk": 3000}
    assert larger["hit_tokens_by_tier"] == {"pool": 0, "ram": 3000, "disk": 0}
    assert (lru["disk_written_blocks"], lru["disk_written_bytes"]) == (6, None)
    assert (optimal["compute_saved"], optimal["hit_tokens_by_tier"]) == (0.5, None)

    # One of the trace's blocks takes 64 MiB in this model.
    sizes = ["--kv-cache-memory", "128MiB", "--ram-cache", "128MiB", "--disk-cache-size", "384MiB"]
    sizes += ["--model", "llama-3-8b", "--policy", "lru"]
    assert results(trace, *sizes) == [lru | {"disk_written_bytes": 384 << 20}]
    simulated = run("replay", trace, *sizes, "--gpu", "H100").stdout
    assert all(text in simulated for text in ("2 + 2 + 6 blocks", "384 MiB", "Simulated serving"))
    for flags, cause in [
        (["--ram-cache", "1GiB"], "--ram-cache needs --model"),
        ([*sizes, "--disk-blocks", 6], "also given in blocks"),
        (["--model", "llama-3-8b", "--ram-cache", "1MiB"], "less than one block"),
    ]:
        result = run("replay", trace, *flags)
        assert result.returncode == 1 and cause in result.stderr


def test_the_page_has_a_chart_and_the_name_stays_text(trace, tmp_path):
    page = tmp_path / "page.html"
    assert "never evicts hits 50.0%" in run("replay", trace, "--html", page).stdout
    assert "<svg" in page.read_text() and "&#60;i&#62;.jsonl" in page.read_text()


def test_a_recurrent_models_checkpoints_are_compared_with_two_baselines(trace, tmp_path):
    hybrid = ["--model", "qwen3-next-80b", "--kv-cache-memory"]
    page = tmp_path / "page.html"
    prices = ["--input-price", 1e6, "--cached-price", 0]
    found = results(trace, *hybrid, "1GiB", *prices, "--html", page)
    assert [(r["checkpoints"], r["policy"], r["hit_tokens"]) for r in found] == [
        (rule, policy, 3 * 512)
        for rule in ("default", "every_block", "request_end")
        for policy in ("lru", "default")
    ]
    assert found[0]["cost"]["with_cache"] == 6000 - 3 * 512
    assert "<svg" in page.read_text() and "At every block" in page.read_text()
    # Three prompts' keys and values would fit in this, but not their checkpoints.
    assert results(trace, *hybrid, "200MiB", "--policy", "lru")[0]["hit_tokens"] == 0
    timed = json.loads(run("replay", trace, *hybrid, "1GiB", "--gpu", "B300", "--json").stdout)
    assert timed["pool"]["checkpoint_bytes"] == 79_036_416 and timed["simulation"]["simulated"]
    for flags, cause in [
        (["--policy", "optimal"], "--policy optimal"),
        (["--capacity-blocks", 4], "--capacity-blocks"),
        (["--ram-cache", "1GiB"], "--speed"),
    ]:
        result = run("replay", trace, *hybrid, "1GiB", *flags)
        assert result.returncode == 1 and cause in result.stderr


def test_bad_flags_are_named_and_the_trace_is_left_whole(trace):
    before = trace.read_text()
    for flag, value in [
        ("--policy", "fifo"),
        ("--capacity-blocks", "4,000"),
        ("--capacity-blocks", "1.5"),
        ("--disk-blocks", "0"),
        ("--html", trace),
    ]:
        result = run("replay", trace, flag, value)
        assert result.returncode == 1 and flag in result.stderr
    assert trace.read_text() == before


def test_a_request_log_replays_to_the_hits_that_the_server_had(tmp_path):
    log = tmp_path / "requests.jsonl"
    with Server(*pool(4096), "--request-log", log) as server:
        asked = [(1, 320, "a"), (1, 320, "a"), (2, 100, "a"), (1, 500, "a"), (1, 500, "b")]
        hits = [cached(server.complete(tokens(s, n), 20, cache_salt=salt)) for s, n, salt in asked]
        server.stop()
    assert hits == [0, 304, 0, 320, 0]
    assert {r["hit_tokens"] for r in results(log, "--capacity-blocks", 256)} == {sum(hits)}
    assert results(log, *pool(4096)) == results(log, "--capacity-blocks", 256)


def test_a_hybrids_request_log_replays_to_the_hits_that_the_server_had(tmp_path):
    log, model = tmp_path / "requests.jsonl", MODELS / "lfm2.gguf"
    system = tokens(1, 96)
    prompts = [system + tokens(seed, 40) for seed in (2, 3, 4, 4)]
    with Server("--kv-cache-memory", "4MiB", "--request-log", log, model=model) as server:
        hits = [cached(server.complete(prompt, 20)) for prompt in prompts]
        server.stop()
    assert hits == [0, 0, 96, 128]
    found = results(log, "--model", model, "--kv-cache-memory", "4MiB", "--policy", "default")
    assert [r["hit_tokens"] for r in found] == [sum(hits), 96 + 96 + 128, 0]


@pytest.mark.parametrize(("retention", "hit"), [("in_memory", 0), ("24h", 288)])
def test_a_retained_prompt_outlasts_a_flood(serve, retention, hit):
    server = serve(*pool(1024), "--eviction-policy", "lru")
    server.complete(tokens(0, 300), 1, prompt_cache_retention=retention)
    for seed in range(1, 6):
        server.complete(tokens(seed, 300), 1)
    assert (server.metrics()[RETAINED] > 0) == (hit > 0)
    assert cached(server.complete(tokens(0, 300), 1)) == hit


def test_a_retention_that_is_too_long_or_no_time_is_refused(serve):
    server = serve(*pool(1024))
    for retention in ("25h", "forever"):
        status, reply = server.send(
            COMPLETIONS, {"prompt": "a", "prompt_cache_retention": retention}
        ).result()
        assert (status, reply["error"]["param"]) == (400, "prompt_cache_retention")
