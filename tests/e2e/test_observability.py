"""Metrics that follow requests, and the request log."""

import json

import pytest
from harness import CHAT, COMPLETIONS, GREEDY, LLAMA, Server, pool, run, tokens, user


def test_histograms_and_counters_follow_the_requests(serve):
    server = serve(*pool(2048))
    for _ in range(3):
        server.stream(COMPLETIONS, prompt=tokens(1, 100), max_tokens=5, **GREEDY)
    server.complete(tokens(2, 10), 1, priority=1)
    metrics = server.metrics()
    for name in ("time_to_first_token", "request_queue_time", "e2e_request_latency"):
        assert (
            metrics[f"vllm:{name}_seconds_count"]
            == metrics[f"vllm:{name}_seconds_bucket/+Inf"]
            == 4
        )
    names = ("request_queue_time", "time_to_first_token", "e2e_request_latency")
    sums = [metrics[f"vllm:{name}_seconds_sum"] for name in names]
    assert 0 < sums[0] < sums[1] < sums[2]
    assert metrics["vllm:inter_token_latency_seconds_count"] == 3 * 4
    assert metrics["kvkeep_time_to_first_token_seconds_count/background"] == 1
    assert metrics["vllm:prompt_tokens_total"] == metrics["vllm:request_prompt_tokens_sum"] == 310
    assert metrics["vllm:request_generation_tokens_sum"] == 16
    assert metrics["vllm:request_success_total/length"] == 4
    assert metrics["kvkeep_tenant_cached_tokens_total/default"] == 2 * 96
    assert 'block_size="16"' in (page := server.get("/metrics")[1])
    assert 'num_gpu_blocks="128"' in page


@pytest.mark.parametrize(("dtype", "label"), [("f16", "auto"), ("int8/fp8", "int8/fp8")])
def test_the_config_metric_names_the_kv_format(serve, dtype, label):
    assert f'cache_dtype="{label}"' in serve("--kv-cache-dtype", dtype).get("/metrics")[1]


def test_a_tenants_name_stays_text_in_a_label(serve, tmp_path):
    tenants = [{"name": 'a"} 1\nforged{x="', "api_key": "key", "admin": True}]
    (tmp_path / "t.json").write_text(json.dumps({"tenants": tenants}))
    page = serve("--tenants", tmp_path / "t.json").as_caller("key").get("/metrics")[1]
    assert "forged" in page
    assert "\nforged" not in page


@pytest.mark.threads
def test_the_log_has_a_line_of_counts_for_each_request_and_no_text(tmp_path):
    log = tmp_path / "requests.jsonl"
    log.write_text("earlier\n")
    with Server(*pool(1024), "--ram-cache", "8MiB", "--request-log", log) as server:
        server.complete(tokens(1, 1001), 1)
        server.complete(tokens(2, 512), 1)
        reply = server.complete(tokens(1, 1001), 3, service_tier="flex")
        server.post(CHAT, messages=user("SECRET"), max_tokens=2, stop="SECRET", cache_salt="SECRET")
        server.stop()
    earlier, *lines = log.read_text().splitlines()
    assert (earlier, len(lines)) == ("earlier", 4)
    assert "SECRET" not in log.read_text()
    line = json.loads(lines[2])
    assert 0 < line["queue_seconds"] <= line["ttft_seconds"] <= line["total_seconds"]
    first, other, again = (json.loads(each)["prompts"][0]["block_ids"] for each in lines[:3])
    assert len(set(first + other)) == 62 + 32 and again == first
    assert {name: value for name, value in line.items() if not isinstance(value, float)} == {
        "version": 1,
        "id": reply["id"],
        "route": COMPLETIONS,
        "tenant": "default",
        "priority": 1,
        "finish_reason": "length",
        "ends_in_tool_call": False,
        "prompt_tokens": 1001,
        "cached_tokens": 992,
        "cached_tokens_by_tier": {"response": 0, "pool": 512, "ram": 480, "disk": 0, "remote": 0},
        "completion_tokens": 3,
        "preemptions": 0,
        "block_size": 16,
        "block_bytes": 8192,
        "prompts": [{"prompt_tokens": 1001, "completion_tokens": 3, "block_ids": first}],
    }


def test_a_log_that_cannot_be_written_is_refused_at_start(tmp_path):
    result = run("serve", LLAMA, "--port", 0, "--request-log", tmp_path)
    assert result.returncode == 1
    assert str(tmp_path) in result.stderr
