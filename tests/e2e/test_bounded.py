"""Windows and budgets, and the hits of layers that see only recent tokens."""

import random
import string

import pytest
from harness import BLOCK, CHAT, COMPLETIONS, GREEDY, MODELS, cached, pool, run, tokens, user

# Both keep 128 tokens, and drop a block at positions 144, 160 and so on.
WINDOW = {"kv_window": 112, "kv_sinks": 16}
BUDGET = {"kv_budget": 128}
FIRST_DROP = 144
either_bound = pytest.mark.parametrize("bound", [WINDOW, BUDGET], ids=["window", "budget"])


def flags_of(bound):
    return [
        word for name, value in bound.items() for word in ("--" + name.replace("_", "-"), value)
    ]


def ask(server, prompt, **fields):
    return server.complete(prompt, 20, logprobs=5, **fields)


def text(seed, count):
    """Each character is a token."""
    return "".join(random.Random(seed).choices(string.ascii_uppercase, k=count))


@either_bound
def test_only_the_same_bound_is_served_what_follows_a_drop(server, cold, bound):
    prompt = tokens(str(bound), 400)
    first, again, whole = (ask(server, prompt, **fields) for fields in (bound, bound, {}))
    assert [cached(first), cached(again), cached(whole)] == [0, 384, FIRST_DROP]
    assert first["choices"] == again["choices"] == ask(cold, prompt, **bound)["choices"]
    assert first["choices"] != whole["choices"] == ask(cold, prompt)["choices"]
    assert first["usage"]["dropped_tokens"] == again["usage"]["dropped_tokens"] == 416 - 128
    assert "dropped_tokens" not in whole["usage"]


@either_bound
def test_a_bound_changes_nothing_until_it_drops(cold, bound):
    prompt = tokens(1, FIRST_DROP - 19)
    reply = ask(cold, prompt, **bound)
    assert reply["usage"]["dropped_tokens"] == 0
    assert reply["choices"] == ask(cold, prompt)["choices"]


@either_bound
def test_the_flags_serve_a_context_that_the_pool_cannot_hold(serve, cold, bound):
    server = serve(*pool(FIRST_DROP), *flags_of(bound), "--max-num-batched-tokens", 7)
    assert server.get("/v1/models")[1]["data"][0]["max_model_len"] == 8192
    prompt = tokens(2, 700)
    assert ask(server, prompt)["choices"] == ask(cold, prompt, **bound)["choices"]
    error = server.refusal(COMPLETIONS, {"prompt": prompt, "kv_window": 0})
    assert error["code"] == "context_length_exceeded"
    assert f"is {FIRST_DROP} tokens" in error["message"]


def test_a_request_with_its_own_bound_may_outgrow_the_pool(serve, cold):
    server = serve(*pool(256), "--response-cache", "1MiB")
    chat = user(text(1, 600))
    for bound in (WINDOW, BUDGET, BUDGET):  # The last comes from the response cache.
        reply, expected = (each.chat(chat, 8, logprobs=True, **bound) for each in (server, cold))
        assert reply["choices"] == expected["choices"]
        assert reply["usage"]["dropped_tokens"] == expected["usage"]["dropped_tokens"] > 400
    assert cached(reply) == reply["usage"]["prompt_tokens"]


def test_anthropics_api_takes_a_bound_too(server):
    body = {"messages": user(text(2, 300)), "max_tokens": 1} | WINDOW
    expected = server.post(CHAT, **body)["usage"]["dropped_tokens"]
    assert server.post("/v1/messages", **body)["usage"]["dropped_tokens"] == expected > 0
    events = server.send("/v1/messages", body | {"stream": True}).result()[1]
    assert f'"dropped_tokens":{expected}' in events


def test_a_prompt_is_warmed_and_explained_under_its_bound(server):
    prompt = tokens(5, 400)
    server.post("/v1/cache/warm", prompt=prompt, **BUDGET)
    explained = [server.post("/v1/cache/explain", prompt=prompt, **bound) for bound in (BUDGET, {})]
    assert [each["cached_tokens"] for each in explained] == [384, FIRST_DROP]


def test_a_stream_reports_the_drops_of_all_its_choices(server):
    body = {"prompt": tokens(3, 200), "max_tokens": 2, "n": 2} | GREEDY | WINDOW
    chunks = server.stream(COMPLETIONS, stream_options={"include_usage": True}, **body)
    assert chunks[-1]["usage"]["dropped_tokens"] == 2 * (192 - 128)


@pytest.mark.parametrize(
    ("model", "dtype"), [("gemma3", "f16"), ("deepseek2", "int8"), ("llama", "int8/int4")]
)
def test_a_budget_chooses_the_same_blocks_after_a_restart(serve, tmp_path, model, dtype):
    flags = ["--kv-cache-dtype", dtype, "--kv-max-kl", 100, *flags_of(BUDGET)]
    flags += ["--disk-cache", tmp_path, "--disk-cache-size", "32MiB", "--cache-timeout", "1m"]
    replies = []
    for _ in range(2):
        server = serve(*flags, model=MODELS / f"{model}.gguf")
        replies.append(ask(server, tokens(4, 300)))
        server.stop()
    assert [cached(reply) for reply in replies] == [0, 288]
    assert replies[0]["choices"] == replies[1]["choices"]


@pytest.mark.parametrize(("model", "dtype"), [("gemma3", "int8/int4"), ("bloom", "fp8")])
def test_choices_that_share_quantised_blocks_and_holes_equal_their_solo_runs(serve, model, dtype):
    """The choices read their first two segments of 256 positions together, and then drop apart."""
    flags = "--kv-cache-dtype", dtype, "--kv-max-kl", 100, "--kv-budget", 192
    server = serve(*flags, model=MODELS / f"{model}.gguf")

    def logprobs(**fields):
        reply = ask(server, tokens(6, 540), temperature=1, **fields)
        return [choice["logprobs"] for choice in reply["choices"]]

    solo = [logprobs(seed=seed, cache_salt=str(seed))[0] for seed in range(3)]
    assert solo[0] != solo[1]
    assert logprobs(seed=0, n=3) == solo


def test_sinks_that_are_absent_or_idle_get_a_warning(serve, server):
    assert "ruins most models" in serve("--kv-window", 64, "--kv-sinks", 0).log()
    assert "--kv-sinks does nothing" in serve("--kv-sinks", 64).log()
    assert "--kv-sinks" not in server.log() + serve(*flags_of(WINDOW)).log()


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"kv_window": -1}, "kv_window"),
        ({"kv_window": 64, "kv_sinks": "4"}, "kv_sinks"),
        ({"kv_sinks": 4}, "kv_sinks"),
        ({"kv_budget": 2**40}, "kv_budget"),
        ({"kv_budget": 64, "kv_window": 60}, "kv_budget"),
    ],
)
def test_a_bound_that_cannot_be_is_refused(server, fields, param):
    assert server.refusal(COMPLETIONS, {"prompt": "a"} | fields)["param"] == param


def test_flags_that_cannot_be_met_are_refused_before_the_model_is_looked_for():
    result = run("serve", "absent.gguf", "--kv-budget", 64, "--kv-window", 60)
    assert result.returncode == 1
    assert "--kv-budget cannot be met" in result.stderr


# As in Gemma's, the system prompt is the start of the first user's turn.
FOLDING_TEMPLATE = (
    "{% for m in messages %}{{ m.content }}{{ '<|im_end|>' if m.role != 'system' }}{% endfor %}"
)


def test_a_sliding_model_hits_on_regenerating_editing_and_starting_anew(serve, tmp_path):
    model, template = MODELS / "gemma3.gguf", tmp_path / "template.jinja"
    template.write_text(FOLDING_TEMPLATE)
    # All the layers of the first chat would take 2 MiB, and its one full layer takes a sixth.
    flags = "--kv-cache-memory", "1MiB", "--max-num-batched-tokens", 32
    server = serve(*flags, "--chat-template", template, model=model)
    cold = serve("--no-enable-prefix-caching", "--chat-template", template, model=model)

    def missed(messages, earlier):
        """Of the tokens that it has in common with the earlier chat."""
        reply, expected = (each.chat(messages, 48, logprobs=True) for each in (server, cold))
        assert reply["choices"] == expected["choices"]
        ours, theirs = (server.post("/tokenize", messages=m)["tokens"] for m in (messages, earlier))
        pairs = enumerate(zip(ours, theirs, strict=False))
        return next((i for i, (a, b) in pairs if a != b), len(ours)) - cached(reply)

    system = [{"role": "system", "content": text(1, 400)}]
    history = [*system, *user(text(2, 350)), {"role": "assistant", "content": text(3, 300)}]
    chat = history + user(text(4, 300))
    assert missed(chat, chat) > 1300
    assert missed(chat, chat) <= BLOCK
    assert missed(history + user(text(5, 40)), chat) <= BLOCK
    assert missed(system + user(text(6, 40)), chat) <= BLOCK
