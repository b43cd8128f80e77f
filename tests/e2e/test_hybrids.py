"""Models with recurrent layers, whose hits end at checkpoints. Every answer must equal cold."""

import itertools
import json
import random
import string
from pathlib import Path

import pytest
from agent_logs import TOOL_TEMPLATE, chat, log_of, tool, write_log
from harness import (
    BLOCK,
    CHAT,
    COMPLETIONS,
    COMPUTED,
    GREEDY,
    HELD,
    MODELS,
    PREEMPTIONS,
    Server,
    cached,
    run,
    tier,
    together,
    tokens,
    user,
)
from valkey import Valkey

HYBRID = MODELS / "granitehybrid.gguf"
PURE = MODELS / "mamba2.gguf"
# Of HYBRID: one attention layer, and two of Mamba-2 with 3 * 320 + 32 * 256 floats.
KV_BYTES_PER_TOKEN = 256
STATE_BYTES = 18 * 4096

EXPLAIN, WARM, MESSAGES = "/v1/cache/explain", "/v1/cache/warm", "/v1/messages"
CHECKPOINT_BYTES = "kvkeep_kv_cache_checkpoint_bytes"
DROPS_REASONING = "--chat-template", Path(__file__).parent / "templates/drops_reasoning.jinja"
PATIENT = "--cache-timeout", "1m"
MARK = {"cache_control": {"type": "ephemeral"}}
# A reply of capitals has the same tokens when it is sent back.
CAPITALS = {"logit_bias": {ord(letter): 100 for letter in string.ascii_uppercase}}
SALTS = (f"secret:{number:016}" for number in itertools.count())


def text(seed, count):
    """In the generated models, each capital letter is a token."""
    return "".join(random.Random(seed).choices(string.ascii_uppercase, k=count))


def whole_blocks(count):
    return count // BLOCK * BLOCK


def prompt_tokens(reply):
    return reply["usage"]["prompt_tokens"]


S = text("system", 2000)
PROMPT = tokens(1, 601)


class Checked:
    """A client with a cache of its own, whose every answer must be that of a server with none."""

    def __init__(self, server, cold):
        self.server, self.cold = server, cold
        self.salt = next(SALTS)

    def post(self, path, **body):
        return self.server.post(path, **body, cache_salt=self.salt)

    def ask(self, path, **body):
        body = GREEDY | {"max_tokens": 4} | body
        reply = self.post(path, **body)
        assert reply["choices"] == self.cold.post(path, **body)["choices"]
        return reply

    def complete(self, prompt, **extra):
        return self.ask(COMPLETIONS, prompt=prompt, logprobs=5, **extra)

    def chat(self, messages, **extra):
        return self.ask(CHAT, messages=messages, logprobs=True, top_logprobs=5, **extra)

    def reasons(self, prompt):
        found = self.post(EXPLAIN, prompt=prompt)
        return found["cached_tokens"], [miss["reason"] for miss in found["misses"]]


@pytest.fixture(scope="module")
def servers():
    """Starts each server once, for all tests that ask for the same."""
    started = {}

    def get(model, *flags):
        if (model, flags) not in started:
            started[model, flags] = Server(*flags, model=model)
        return started[model, flags]

    yield get
    for server in started.values():
        server.__exit__()


@pytest.fixture
def cold_of(servers):
    return lambda model, *flags: servers(model, *flags, "--no-enable-prefix-caching")


@pytest.fixture
def client_of(servers, cold_of):
    return lambda model, *flags: Checked(servers(model, *flags), cold_of(model, *flags))


@pytest.fixture(params=[HYBRID, PURE], ids=["hybrid", "pure"])
def model(request):
    return request.param


@pytest.fixture
def client(client_of, model):
    return client_of(model)


@pytest.fixture
def own(serve, cold_of):
    """Starts a server that lasts for one test."""
    return lambda model, *flags: Checked(serve(*flags, model=model), cold_of(model))


def test_each_turn_of_a_chat_computes_only_what_is_new(client):
    messages, known = [], 0
    for turn in range(5):
        messages += user(text(turn, 50))
        reply = client.chat(messages, max_tokens=40, **CAPITALS)
        assert cached(reply) == whole_blocks(known)
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
        known = reply["usage"]["total_tokens"] - 1


def test_a_turn_computes_from_the_last_reply_if_the_template_drops_reasoning(client_of):
    client = client_of(HYBRID, *DROPS_REASONING)
    messages, kept = [], 0
    for turn in range(5):
        messages += user(text(turn, 50))
        assert kept <= cached(client.chat(messages, max_tokens=40)) + BLOCK
        before_reply = client.post("/tokenize", messages=messages, add_generation_prompt=False)
        kept = before_reply["count"]
        messages.append({"role": "assistant", "content": "DONE", "reasoning_content": "HMM"})


def test_the_same_prompt_again_is_a_full_hit(client):
    assert [cached(client.complete(PROMPT)) for _ in range(2)] == [0, 592]


@pytest.mark.parametrize("search", [{"temperature": 1, "seed": 7}, {"use_beam_search": True}])
def test_choices_share_one_prefill(client, search):
    before = client.server.metrics()[COMPUTED]
    reply = client.complete(PROMPT[:190], n=4, max_tokens=20, **search)
    assert len({choice["text"] for choice in reply["choices"]}) > 1
    assert client.server.metrics()[COMPUTED] - before == 190 + 4 * 19


def test_a_choice_is_what_its_seed_gives_alone(client):
    choices = client.complete(PROMPT[:190], n=3, max_tokens=20, temperature=1, seed=7)["choices"]
    alone = client.complete(PROMPT[:190], max_tokens=20, temperature=1, seed=9)["choices"]
    assert alone[0]["logprobs"] == choices[2]["logprobs"]


@pytest.mark.bulk
def test_the_second_question_of_a_chat_hits_the_system_prompt(client):
    replies = [client.chat(chat(S, text(number, 100))["messages"]) for number in range(2)]
    assert cached(replies[0]) == 0
    assert cached(replies[1]) >= len(S) - BLOCK


@pytest.mark.bulk
def test_the_third_bare_completion_hits_where_the_first_two_parted(client):
    hits = [cached(client.complete(S + letter * 100)) for letter in "ABC"]
    assert hits[0] == 0 and hits[1] < hits[2] == len(S)


@pytest.mark.bulk
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_sixteen_users_at_once_compute_a_cold_system_prompt_once(client, path):
    def body(letter):
        messages = chat(S, letter * 30) | {"logprobs": True}
        prompt = messages if path == CHAT else {"prompt": S + letter * 30, "logprobs": 0}
        return GREEDY | prompt | {"max_tokens": 4}

    bodies = [body(letter) for letter in string.ascii_uppercase[:16]]
    before = client.server.metrics()[COMPUTED]
    with client.server.paused():
        calls = [client.server.send(path, each | {"cache_salt": client.salt}) for each in bodies]
    replies = [call.result()[1] for call in calls]
    own_tokens = sum(prompt_tokens(reply) + 4 - len(S) for reply in replies)
    assert client.server.metrics()[COMPUTED] - before <= len(S) + own_tokens
    for each, reply in list(zip(bodies, replies, strict=True))[::5]:
        assert reply["choices"] == client.cold.post(path, **each)["choices"]


@pytest.mark.bulk
def test_a_late_change_in_a_long_prompt_resumes_from_a_sparse_checkpoint(client):
    prompt = tokens(1, 8000)
    client.post(COMPLETIONS, prompt=prompt, max_tokens=1)
    prompt[7000] += 1
    assert client.reasons(prompt)[1] == ["no_checkpoint", "diverged"]
    assert 5000 <= cached(client.complete(prompt)) < 7000


@pytest.mark.bulk
def test_a_retry_goes_on_from_where_a_prefill_was_cancelled(own, model):
    client = own(model, "--max-num-batched-tokens", BLOCK)
    prompt = tokens(1, 6000)
    call = client.server.send(COMPLETIONS, {"prompt": prompt, "cache_salt": client.salt})
    client.server.wait_for_metrics(lambda found: found[COMPUTED] >= 3000)
    call.close()
    computed = min(client.server.wait_until_idle()[COMPUTED], len(prompt) - 1)
    assert cached(client.complete(prompt)) == whole_blocks(computed)


def test_four_requests_that_outgrow_the_pool_all_finish(own):
    client = own(HYBRID, "--kv-cache-memory", 8 * STATE_BYTES)
    bodies = [
        GREEDY | {"prompt": tokens(n, 100), "max_tokens": 300, "logprobs": 0} for n in range(4)
    ]
    with client.server.paused():
        calls = [client.server.send(COMPLETIONS, body) for body in bodies]
    answers = together(lambda body: client.cold.post(COMPLETIONS, **body), bodies)
    assert [call.result()[1]["choices"] for call in calls] == [a["choices"] for a in answers]
    found = client.server.wait_until_idle()
    assert found[PREEMPTIONS] > 0 and found[HELD] == 0


def test_requests_take_turns_in_a_pool_of_two_states(own, servers):
    client = own(
        PURE, "--kv-cache-memory", 2 * int(servers(PURE).metrics()["kvkeep_recurrent_state_bytes"])
    )
    replies = together(lambda n: client.complete(tokens(n, 50), max_tokens=30), range(4))
    assert [reply["usage"]["completion_tokens"] for reply in replies] == [30] * 4


def test_a_restart_hits_on_disk_but_not_for_another_tenant_or_after_an_erasure(
    serve, cold_of, model, tmp_path, two_tenants
):
    flags = "--disk-cache", tmp_path / "kv", "--disk-cache-size", "64MiB", *PATIENT, *two_tenants
    first = serve(*flags, model=model)
    assert first.as_caller("a").ask_like(cold_of(model), PROMPT) == 0
    first.stop()
    second = serve(*flags, model=model)
    a, b = second.as_caller("a"), second.as_caller("b")
    assert a.ask_like(cold_of(model), PROMPT) == 592
    assert b.ask_like(cold_of(model), PROMPT) == 0
    assert a.erase()[0] == 200
    assert a.ask_like(cold_of(model), PROMPT) == 0
    assert b.ask_like(cold_of(model), PROMPT) == 592


SMALL_POOL = "--kv-cache-memory", 4 * STATE_BYTES + 640 * KV_BYTES_PER_TOKEN


def push_out(client):
    """Leaves nothing else in a small pool, whatever its policy values."""
    client.server.wait_until_written()
    capacity = sum(n for name, n in client.server.metrics().items() if "kv_cache_bytes/" in name)
    count = (int(capacity) - STATE_BYTES) // KV_BYTES_PER_TOKEN
    client.server.complete(tokens("other", count - 1), 1)


def test_evicted_checkpoints_come_back_from_ram(own):
    client = own(HYBRID, *SMALL_POOL, "--ram-cache", "16MiB")
    client.complete(PROMPT)
    push_out(client)
    assert client.post(EXPLAIN, prompt=PROMPT)["cached_tokens_by_tier"] == {"pool": 0, "ram": 592}
    assert cached(client.complete(PROMPT)) == 592


def test_a_second_server_hits_in_valkey(serve, cold_of, model, key_file, tmp_path):
    with Valkey() as valkey:
        flags = "--remote-cache", valkey.url, "--cache-key-file", key_file, *PATIENT
        for name, expected in {"first": 0, "second": 592}.items():
            server = serve(*flags, model=model, home=tmp_path / name)
            assert server.ask_like(cold_of(model), PROMPT) == expected
            found = server.wait_until_written()
    assert found[tier("hits_total", "remote")] > 0


@pytest.mark.parametrize(
    ("loses_state", "reason"), [(True, "checkpoint_evicted"), (False, "evicted")]
)
def test_a_checkpoint_or_its_attention_blocks_alone_give_a_shorter_hit(
    own, key_file, loses_state, reason
):
    with Valkey() as valkey:
        remote = "--remote-cache", valkey.url, "--cache-key-file", key_file, *PATIENT
        client = own(HYBRID, *SMALL_POOL, *remote)
        client.complete(PROMPT[:200])
        client.server.wait_until_written()
        earlier = set(valkey.block_keys())
        client.complete(PROMPT[:400])
        client.server.wait_until_written()
        later = set(valkey.block_keys()) - earlier
        push_out(client)
        assert client.reasons(PROMPT[:400]) == (384, ["partial_block"])
        for key in later:
            if (int(valkey.call("STRLEN", key)) >= STATE_BYTES) == loses_state:
                valkey.call("DEL", key)
        assert client.reasons(PROMPT[:400]) == (192, [reason, "partial_block"])
        assert cached(client.complete(PROMPT[:400])) == 192
        assert client.server.metrics()[f"kvkeep_missed_tokens_total/{reason}"] == 192


def test_anyone_is_told_of_whole_blocks_that_lack_only_a_checkpoint(client, model):
    client.salt = "no secret"
    client.complete(PROMPT[:400])
    edited = PROMPT[:300] + tokens(2, 100)
    found = client.post(EXPLAIN, prompt=edited)
    runs = [(miss["reason"], miss["tokens"]) for miss in found["misses"]]
    # With no attention blocks, only the history knows of them, and that needs a secret salt.
    assert runs == (
        [("no_checkpoint", 288), ("not_cached", 112)] if model == HYBRID else [("not_cached", 400)]
    )
    compared = client.post(EXPLAIN, prompt=edited, previous={"prompt": PROMPT[:400]})
    assert [miss["reason"] for miss in compared["misses"]] == ["no_checkpoint", "diverged"]


def test_nobody_is_told_of_a_prompt_that_has_been_evicted(own):
    client = own(HYBRID, "--kv-cache-memory", 2 * STATE_BYTES + 640 * KV_BYTES_PER_TOKEN)
    client.salt = "no secret"
    guess = PROMPT[:100] + tokens(2, 100)
    client.post(COMPLETIONS, prompt=PROMPT[:200], max_tokens=1)
    assert client.reasons(guess) == (0, ["no_checkpoint", "not_cached"])
    client.post(COMPLETIONS, prompt=tokens(3, 920), max_tokens=1)
    assert client.reasons(guess) == (0, ["not_cached"])


def test_a_new_chat_hits_up_to_the_end_of_the_tools(client_of):
    client = client_of(HYBRID, *TOOL_TEMPLATE)
    bodies = [chat(text(0, 100), letter * 50, tools=[tool(1), tool(2)]) for letter in "AB"]
    client.chat(**bodies[0])
    reply = client.chat(**bodies[1])
    assert prompt_tokens(reply) - cached(reply) < 50 + 2 * BLOCK


def test_a_long_chat_takes_few_checkpoints(own):
    """After the system prompt and at its end, and none after each turn."""
    client = own(HYBRID)
    reply = client.chat(
        chat(text(0, 100), *(text(n, 40) for n in range(7)))["messages"], max_tokens=1
    )
    assert prompt_tokens(reply) < 512 and prompt_tokens(reply) % BLOCK
    assert client.server.wait_until_idle()[CHECKPOINT_BYTES] == 2 * STATE_BYTES


def blocks(stable, mark, rest):
    return [{"type": "text", "text": stable} | mark, {"type": "text", "text": rest}]


def marked_system(*parts):
    return {"system": blocks(*parts), "messages": user("HELLO")}


def marked_turn(*parts):
    return {"messages": user(blocks(*parts))}


def marked_result(*parts):
    call = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": blocks(*parts)}
    turns = [*user("HELLO"), {"role": "assistant", "content": [call]}, *user([result])]
    return {"messages": turns}


@pytest.mark.parametrize("body_of", [marked_system, marked_turn, marked_result])
@pytest.mark.parametrize("mark", [MARK, {}], ids=["marked", "unmarked"])
def test_anthropics_mark_takes_a_checkpoint_inside_a_message(client_of, body_of, mark):
    client = client_of(HYBRID, *TOOL_TEMPLATE)
    for letter in "AB":
        body = body_of(text(0, 200), mark, letter * 100) | {"max_tokens": 8, "temperature": 0}
        reply = client.post(MESSAGES, **body)
    assert (reply["usage"]["cache_read_input_tokens"] >= 200 - BLOCK) == bool(mark)
    assert reply["content"] == client.cold.post(MESSAGES, **body)["content"]


@pytest.mark.parametrize(("retention", "kept"), [(MARK, True), ({}, False)])
def test_a_marked_checkpoint_outlasts_other_traffic(own, retention, kept):
    client = own(HYBRID, "--kv-cache-memory", 10 * STATE_BYTES, "--eviction-policy", "lru")
    for letter in "AB":
        client.post(MESSAGES, **marked_turn(text(0, 200), retention, letter * 50), max_tokens=1)
    for seed in range(8):
        client.server.complete(tokens(seed, 100), 1)
    found = client.post(EXPLAIN, **marked_turn(text(0, 200), retention, "C" * 50))
    assert found["cached_tokens"] == (192 if kept else 0)


@pytest.mark.parametrize("length", [200, 205, 210])
def test_what_is_warmed_hits_when_its_last_text_goes_on(client, length):
    rules, document = text(0, length), text(1, length)
    client.post(WARM, **chat(rules))
    assert cached(client.chat(chat(rules, "HELLO")["messages"])) >= length - BLOCK
    client.post(WARM, **chat(rules, document))
    assert cached(client.chat(chat(rules, document + "WHY")["messages"])) >= 2 * length - BLOCK


@pytest.mark.parametrize("name", ["window", "budget"])
def test_a_bound_is_refused_by_name(client, model, name):
    for path, prompt in itertools.product((COMPLETIONS, EXPLAIN, WARM), ("A", [5])):
        error = client.server.refusal(path, {"prompt": prompt, f"kv_{name}": 256})
        assert error["param"] == f"kv_{name}" and "recurrent" in error["message"]
    client.complete("A", **{f"kv_{name}": 0})
    result = run("serve", model, "--port", 0, f"--kv-{name}", 256)
    assert result.returncode == 1
    assert f"--kv-{name}" in result.stderr and "recurrent" in result.stderr


def test_the_log_and_the_metrics_give_the_sizes(servers):
    hybrid, pure = servers(HYBRID), servers(PURE)
    fitting = whole_blocks(((16 << 20) - STATE_BYTES) // KV_BYTES_PER_TOKEN)
    assert f"in which {fitting} tokens fit" in hybrid.log()
    assert "Recurrent state: 72 KiB" in hybrid.log()
    assert hybrid.metrics()["kvkeep_recurrent_state_bytes"] == STATE_BYTES
    found = pure.metrics()
    states = sum(number for name, number in found.items() if "kv_cache_blocks/" in name)
    assert states == (16 << 20) // found["kvkeep_recurrent_state_bytes"]
    assert f"in which {states:.0f} states fit" in pure.log()


@pytest.mark.bulk
@pytest.mark.parametrize("dtype", [("int8",), ("fit", "--kv-max-kl", 0.01)])
def test_quantised_kv_is_exact_in_the_attention_layers(serve, cold_of, dtype):
    server = serve("--kv-cache-dtype", *dtype, model=HYBRID)
    replies = [server.complete(PROMPT, 8, logprobs=5) for _ in range(2)]
    assert [cached(reply) for reply in replies] == [0, 592]
    assert replies[0]["choices"] == replies[1]["choices"]
    assert replies[0]["choices"] != cold_of(HYBRID).complete(PROMPT, 8, logprobs=5)["choices"]


def test_a_model_with_no_attention_has_no_kv_to_quantise():
    for command in (("serve", PURE, "--port", 0), ("quality", PURE)):
        result = run(*command, "--kv-cache-dtype", "int8")
        assert result.returncode == 1 and "attention layers" in result.stderr


def test_quality_measures_the_attention_layers():
    flags = "--threads", 1, "--chunks", 2, "--chunk-tokens", 128, "--retrieval-tokens", 256
    result = run("quality", HYBRID, "--json", "--kv-cache-dtype", "int8,int4", *flags)
    f16, int8, int4 = json.loads(result.stdout)["settings"]
    assert f16["bytes_per_2048_tokens"] == 2048 * KV_BYTES_PER_TOKEN + STATE_BYTES
    assert 0 == f16["kl_divergence"] < int8["kl_divergence"] < int4["kl_divergence"]
    assert f16["retrieval"]["facts"] > 1


@pytest.mark.parametrize("fault", ["timestamp", "rewritten_history"])
def test_lint_counts_only_hits_that_end_at_a_checkpoint(servers, tmp_path, fault):
    requests = log_of(fault)[:10]
    result = run("lint", write_log(tmp_path / "log", requests), "--model", HYBRID, "--json")
    salt = {"cache_salt": next(SALTS), "max_tokens": 1}
    hits = sum(cached(servers(HYBRID).post(CHAT, **body | salt)) for body in requests)
    assert json.loads(result.stdout)["cached_tokens"] == hits
