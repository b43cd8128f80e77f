"""POST /v1/cache/warm, and --warm."""

import pytest
from agent_logs import EXAMPLES, RULES, as_anthropic, chat, write_log
from harness import (
    BLOCK,
    COMPLETIONS,
    COMPUTED,
    GREEDY,
    HELD,
    LLAMA,
    MODELS,
    RUNNING,
    cached,
    pool,
    run,
    tokens,
    user,
    wait_for,
)

WARM = "/v1/cache/warm"


def test_a_warmed_system_prompt_hits_and_changes_no_answer(serve, cold):
    server = serve()
    reply = server.post(WARM, **chat(RULES))
    assert (reply["cached_tokens"], reply["retained_tokens"]) == (0, 0)
    assert server.metrics()[COMPUTED] == reply["prompt_tokens"]
    messages = chat(RULES, "Hello")["messages"]
    answer = server.chat(messages, 8)
    assert cached(answer) >= reply["prompt_tokens"] - 2 * BLOCK
    assert answer["choices"] == cold.chat(messages, 8)["choices"]


def test_a_sliding_model_keeps_the_end_of_a_warmed_system_prompt(serve):
    flags = "--kv-cache-memory", "1MiB", "--max-num-batched-tokens", 32
    server = serve(*flags, model=MODELS / "gemma3.gguf")
    server.post(WARM, **chat(RULES, 2 * EXAMPLES))  # Twice what the pool would hold of every layer.
    reply = server.chat(chat(RULES, "Hello")["messages"], 1)
    assert cached(reply) >= reply["usage"]["prompt_tokens"] - 3 * BLOCK


def test_anthropics_mark_pins_what_is_warmed(server):
    body = as_anthropic(chat(RULES, "Hello")) | {"cache_salt": "marked"}
    assert server.post(WARM, **body)["retained_tokens"] == 0
    reply = server.post(WARM, **body, cache_control={"type": "ephemeral"})
    assert reply["retained_tokens"] > reply["prompt_tokens"] - BLOCK


def test_a_mark_pins_a_chat_that_has_nothing_else_of_anthropics(server):
    block = {"type": "text", "text": RULES, "cache_control": {"type": "ephemeral"}}
    reply = server.post(WARM, model="claude", messages=user([block]))
    assert reply["retained_tokens"] > reply["prompt_tokens"] - BLOCK


@pytest.mark.parametrize(("retention", "kept"), [(None, 0), ("1h", 256)])
def test_a_pinned_prompt_outlasts_other_traffic(serve, retention, kept):
    server = serve(*pool(1024), "--eviction-policy", "lru")
    reply = server.post(WARM, prompt=tokens(1, 257), prompt_cache_retention=retention)
    assert reply["retained_tokens"] == kept
    for seed in range(2, 6):
        server.complete(tokens(seed, 500), 1)
    assert cached(server.complete(tokens(1, 257), 1)) == kept


def test_warming_is_background_work_that_ends_with_its_client(serve, endless_model):
    server = serve("--max-num-seqs", 1, model=endless_model)
    stream = server.send(COMPLETIONS, {"prompt": "a", "max_tokens": 1 << 20} | GREEDY)
    server.wait_for_metrics(lambda found: found[RUNNING] == 1)
    warming = server.send(WARM, {"prompt": tokens(1, 100), "priority": -5})
    server.wait_for_metrics(lambda found: found["kvkeep_requests_waiting/background"] == 1)
    warming.close()
    server.wait_for_metrics(lambda found: found["kvkeep_requests_waiting/background"] == 0)
    stream.close()
    assert server.wait_until_idle()[HELD] == 0
    assert cached(server.complete(tokens(1, 100), 1)) == 0


def test_warming_needs_prefix_caching(cold):
    assert "prefix caching is off" in cold.refusal(WARM, {"prompt": "a"})["message"]


def test_a_file_warms_each_prompt_for_its_tenant_alone(serve, tmp_path, two_tenants):
    bodies = [{"prompt": tokens(seed, 100), "tenant": "ab"[seed % 2]} for seed in range(6)]
    path = write_log(tmp_path / "warm.jsonl", bodies)
    server = serve("--warm", path, "--max-waiting-requests", 1, *two_tenants)
    wait_for(lambda: "Warmed" in server.log())
    assert "prompts: 6; tokens: 600" in server.log()
    caller = server.as_caller("a")
    assert [cached(caller.complete(body["prompt"], 1)) for body in bodies] == [96, 0] * 3


@pytest.mark.bulk
def test_a_stop_does_not_wait_for_the_file(serve, tmp_path):
    bodies = [{"prompt": tokens(seed, 8000)} for seed in range(40)]
    server = serve("--warm", write_log(tmp_path / "warm.jsonl", bodies))
    server.stop()
    assert "Warmed" not in server.log()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"prompt": "a"}, "'tenant' is required"),
        ({"prompt": "a", "tenant": "c"}, "'tenant' is not a tenant's name"),
        ({"prompt": tokens(1, 9000), "tenant": "a"}, "prompt is too long"),
    ],
)
def test_a_bad_request_in_the_file_stops_the_start(tmp_path, two_tenants, body, cause):
    path = write_log(tmp_path / "warm.jsonl", [{"prompt": "a", "tenant": "a"}, body])
    result = run(
        "serve", LLAMA, "--port", 0, "--kv-cache-memory", "16MiB", "--warm", path, *two_tenants
    )
    assert result.returncode == 1
    assert f"warm.jsonl, line 2: {cause}" in result.stderr
