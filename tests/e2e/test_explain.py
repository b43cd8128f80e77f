"""POST /v1/cache/explain, and the metrics of missed tokens."""

import pytest
from agent_logs import RULES, as_anthropic, chat, clock, prose, tool
from agents import MESSAGES
from harness import BLOCK, CHAT, COMPLETIONS, COMPUTED, cached, pool, tokens, user

EXPLAIN = "/v1/cache/explain"
SECRET = {"cache_salt": "secret:long enough to be one"}


def misses(explanation):
    return [(miss["reason"], miss["tokens"]) for miss in explanation["misses"]]


@pytest.mark.parametrize("proof", ["cache_salt", "previous"])
def test_a_timestamp_stops_the_hit_and_is_named(serve, proof):
    server = serve()
    before, after = f"é {prose('before', 70)}\n", f"\n{prose('after', 70)}"
    first, second = (chat(before + clock(minute) + after, "Hello") for minute in (10, 25))
    salt = SECRET if proof == "cache_salt" else {}
    server.chat(first["messages"], 1, **salt)
    computed = server.metrics()[COMPUTED]
    explanation = server.post(EXPLAIN, **second, **salt or {"previous": first})
    assert server.metrics()[COMPUTED] == computed

    old, new = (server.post("/tokenize", **body)["tokens"] for body in (first, second))
    differs = next(i for i, token in enumerate(old) if token != new[i])
    assert min(differs, len(new) - differs) > 2000
    hit = differs // BLOCK * BLOCK
    character = len(before) + clock(25).index("25")
    (miss,) = explanation["misses"]
    assert miss["diverged_at"].pop("text").startswith("25:07.\n")
    assert miss == {
        "reason": "diverged",
        "first_token": hit,
        "tokens": len(new) - hit,
        "diverged_at": {
            "token": differs,
            "message": 0,
            "field": "messages[0].content",
            "character": character,
        },
    }
    assert (
        f"token {differs}, in messages[0].content at character {character}."
        in explanation["summary"]
    )
    assert explanation["cached_tokens"] == cached(server.chat(second["messages"], 1, **salt)) == hit
    metrics = server.metrics()
    assert metrics["kvkeep_missed_tokens_total/diverged"] == len(new) - hit
    assert metrics["kvkeep_missed_tokens_total/never_seen"] == len(old)


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize(
    ("old", "new", "place"),
    [
        ({"prompt": f"{RULES} 1"}, {"prompt": f"{RULES} ?"}, (None, "prompt", len(RULES) + 1)),
        (chat(RULES, "1"), chat(RULES, "user"), (1, "messages[1].content", 0)),
        (chat(RULES, "A", "A", "A"), chat(RULES, "A", "A", "AB"), (3, "messages[3].content", 1)),
        (chat(RULES, "AB"), chat(RULES, "A"), (1, "messages[1].content", 1)),
        (
            chat(RULES, parts("A", "BC")),
            chat(RULES, parts("A", "BD")),
            (1, "messages[1].content[1].text", 1),
        ),
        (
            chat(RULES, "A", "B"),
            {"messages": chat(RULES, "A")["messages"] + user("B")},
            (2, "messages[2].content", None),
        ),
        (chat(RULES, "A", "B", "C"), chat(RULES, "A", "B"), (None, None, None)),
        (
            chat(RULES, "A", tools=[tool(0), tool(1), tool(2)]),
            chat(RULES, "A", tools=[tool(0), tool(2), tool(1)]),
            (None, "tools[1]", None),
        ),
        (
            chat(f"{RULES} 1", "A"),
            as_anthropic(chat(f"{RULES} ?", "A")),
            (None, "system[0].text", len(RULES) + 1),
        ),
    ],
)
def test_a_divergence_is_traced_to_its_field(tool_server, request, old, new, place):
    salt = {"cache_salt": f"secret:{request.node.name}"}
    tool_server.post(COMPLETIONS if "prompt" in old else CHAT, **old | salt, max_tokens=1)
    for proof in (salt, {"previous": old}):
        found = tool_server.post(EXPLAIN, **new | proof)["misses"][-1]["diverged_at"]
        assert (found["message"], found["field"], found["character"]) == place


@pytest.mark.parametrize(
    "salt", [{}, *({"cache_salt": s} for s in ("secret:a", "a-whole-team-s-application"))]
)
@pytest.mark.parametrize("known", [3, 32, 37, 39])
def test_a_right_and_a_wrong_guess_at_anothers_next_token_look_alike(server, salt, known):
    secret = tokens(f"secret {known}", 40)
    server.complete(secret, 1, **salt)

    def replies(guess):
        start = [*secret[:known], guess]
        asked = [{"prompt": start + rest} for rest in ([], [7], [7] * 40)]
        asked.append({"prompt": [*start, 8], "previous": {"prompt": start}})
        return [server.post(EXPLAIN, **body | salt) for body in asked]

    assert replies(secret[known]) == replies(secret[known] + 1)


def test_a_guess_that_is_sent_moves_the_same_metrics_right_or_wrong(serve):
    server = serve()

    def counted(salt, prompt):
        before = server.metrics()
        server.complete(prompt, 1, cache_salt=salt)
        return {k: v - before[k] for k, v in server.metrics().items() if "missed_tokens" in k}

    for length, known, rest in [(40, 37, 0), (80, 37, 0), (80, 37, 30), (40, 3, 0)]:
        secret, moved = tokens(1, length), []
        for guess in (secret[known], secret[known] + 1):
            salt = f"{length} {known} {rest} {guess}"
            server.complete(secret, 1, cache_salt=salt)
            moved.append(counted(salt, [*secret[:known], guess, *tokens(2, rest)]))
        assert moved[0] == moved[1]
        assert sum(moved[0].values()) > 0


def test_what_no_longer_hits_is_confirmed_only_under_a_secret_salt(serve):
    server = serve(*pool(256), "--eviction-policy", "lru")
    for salt, reason in (({}, "not_cached"), (SECRET, "evicted")):
        server.complete(tokens(1, 100), 1, **salt)
        server.complete(tokens(2, 255), 1, **salt)
        sent, unsent = (server.post(EXPLAIN, prompt=tokens(i, 100), **salt) for i in (1, 9))
        assert misses(sent)[0][0] == reason
        assert (sent == unsent) == (not salt)


def test_a_previous_request_gives_each_reason_and_is_checked_like_any(server):
    earlier = tokens("previous", 40)
    for prompt, expected in [
        (earlier, [("evicted", 32), ("partial_block", 8)]),
        (earlier + [7] * 20, [("evicted", 32), ("partial_block", 8), ("never_seen", 20)]),
        (earlier[:20] + [7] * 20, [("evicted", 16), ("diverged", 24)]),
    ]:
        assert misses(server.post(EXPLAIN, prompt=prompt, previous={"prompt": earlier})) == expected
    for previous in ("text", {}):
        assert server.refusal(EXPLAIN, {"prompt": "a", "previous": previous})["param"] == "previous"


def test_another_tenants_prompt_was_never_seen(serve, two_tenants):
    server = serve(*two_tenants)
    sender, other = server.as_caller("a"), server.as_caller("b")
    body = {"prompt": tokens(1, 100)} | SECRET
    unsent = other.post(EXPLAIN, **body)
    sender.complete(tokens(1, 100), 1, **SECRET)
    assert other.post(EXPLAIN, **body) == unsent
    assert misses(unsent) == [("never_seen", 100)]
    assert misses(sender.post(EXPLAIN, **body)) == [("partial_block", 4)]
    server.refusal(EXPLAIN, {"prompt": "a"}, 401)


@pytest.mark.parametrize(
    ("flags", "tiers", "lost"),
    [
        ((), {"pool": 512}, [("evicted", 480), ("partial_block", 9)]),
        (("--ram-cache", "8MiB"), {"pool": 512, "ram": 480}, [("partial_block", 9)]),
    ],
)
def test_what_left_the_pool_is_in_a_tier_or_evicted(serve, flags, tiers, lost):
    server = serve(*pool(1024), "--eviction-policy", "lru", *flags)
    server.complete(tokens(1, 1001), 1, **SECRET)
    server.complete(tokens(2, 512), 1)
    explanation = server.post(EXPLAIN, prompt=tokens(1, 1001), **SECRET)
    assert (explanation["cached_tokens_by_tier"], misses(explanation)) == (tiers, lost)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "one of 'messages', 'prompt' and 'input'"),
        ({"prompt": "a", "messages": user("a")}, "one of 'messages', 'prompt' and 'input'"),
        ({"prompt": ["a", "b"]}, "not a batch"),
        ({"prompt": tokens(1, 9000)}, "maximum context length"),
    ],
)
def test_a_body_that_is_not_one_prompt_is_refused(server, body, cause):
    assert cause in server.refusal(EXPLAIN, body)["message"]


USE = {"type": "tool_use", "id": "1", "name": "f", "input": {"z": 1}}
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": RULES}


@pytest.mark.parametrize(
    "body",
    [
        as_anthropic(chat(RULES, "A")),
        {"messages": [*user("A"), {"role": "assistant", "content": [USE]}, *user([RESULT])]},
    ],
)
def test_what_an_agent_sends_to_anthropics_route_is_explained(tool_server, body):
    body = body | {"model": "claude", "max_tokens": 1}
    tool_server.post(MESSAGES, **body)
    hit = tool_server.post(MESSAGES, **body)["usage"]["cache_read_input_tokens"]
    assert tool_server.post(EXPLAIN, **body)["cached_tokens"] == hit > 0
