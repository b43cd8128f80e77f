"""Whole replies, kept for exact repeats."""

import contextlib
import json

import pytest
from harness import COMPLETIONS, GENERATED, GREEDY, RUNNING, WAITING, cached, together, tokens

CACHE = "--response-cache", "1MiB"
BODY = GREEDY | {"prompt": tokens(1, 50), "max_tokens": 8, "logprobs": 2}
BYTES = "kvkeep_response_cache_bytes"


def ask(server, **changes):
    """The header, and the reply."""
    with contextlib.closing(server.send(COMPLETIONS, BODY | changes)) as call:
        response = call.connection.getresponse()
        assert response.status == 200
        return response.getheader("X-Response-Cache"), json.load(response)


def marks(server, count=2, **changes):
    return [ask(server, **changes)[0] for _ in range(count)]


def test_it_is_off_by_default(server):
    assert marks(server) == [None, None]


def test_a_repeat_gets_the_same_reply_with_no_work(serve):
    server = serve(*CACHE)
    (first_mark, first), (second_mark, second) = ask(server), ask(server)
    assert (first_mark, second_mark) == ("miss", "hit")
    assert second["choices"] == first["choices"]
    assert second["id"] != first["id"]
    assert (cached(first), cached(second)) == (0, 50)
    (chunk,) = server.stream(COMPLETIONS, **BODY)
    assert chunk["choices"] == first["choices"]
    metrics = server.metrics()
    assert (metrics[GENERATED], metrics["kvkeep_response_cache_hits_total"]) == (8, 2)


def test_whatever_can_change_the_answer_is_in_the_key(serve):
    server = serve(*CACHE)
    seeded = {"temperature": 1, "seed": 1}
    for change in [
        {}, {"prompt": tokens(2, 50)}, {"max_tokens": 9}, {"logprobs": 3}, {"stop": "zz"}, {"n": 2},
        {"ignore_eos": False}, {"skip_special_tokens": False}, {"cache_salt": "s"},
        {"presence_penalty": 1}, {"frequency_penalty": 1}, {"repetition_penalty": 2},
        {"use_beam_search": True}, {"use_beam_search": True, "length_penalty": 2},
        {"use_beam_search": True, "best_of": 2}, seeded, seeded | {"seed": 2},
        seeded | {"temperature": 0.5}, seeded | {"top_p": 0.5}, seeded | {"top_k": 5},
        seeded | {"min_p": 0.1},
    ]:  # fmt: skip
        assert marks(server, **change) == ["miss", "hit"], change
    assert marks(server, temperature=1) == ["bypass", "bypass"]


def test_cache_control_is_honoured(serve):
    server = serve(*CACHE)
    assert marks(server.as_caller("-", **{"Cache-Control": "no-store"})) == ["bypass", "bypass"]
    assert server.metrics()[BYTES] == 0
    assert marks(server.as_caller("-", **{"cache-control": "No-Cache"})) == ["bypass", "bypass"]
    assert marks(server, 1) == ["hit"]
    assert server.metrics()[GENERATED] == 4 * 8


@pytest.mark.threads
def test_tenants_share_no_reply_and_erase_only_their_own(serve, tmp_path):
    tenants = [{"name": name, "api_key": name} for name in "ab"]
    (tmp_path / "t.json").write_text(json.dumps({"tenants": tenants}))
    server = serve(*CACHE, "--tenants", tmp_path / "t.json")
    a, b = server.as_caller("a"), server.as_caller("b")
    assert marks(a) == marks(b) == ["miss", "hit"]
    both = server.metrics()[BYTES]
    a.erase()
    assert server.metrics()[BYTES] == both / 2
    assert (marks(a), marks(b)) == (["miss", "hit"], ["hit", "hit"])


@pytest.mark.parametrize("flag", ["--response-cache-ttl", "--cache-ttl"])
def test_replies_expire_on_an_idle_server(serve, flag):
    server = serve(*CACHE, flag, "200ms")
    ask(server)
    server.wait_for_metrics(lambda found: found[BYTES] == 0)
    assert marks(server, 1) == ["miss"]


@pytest.mark.threads
def test_clients_that_join_leave_and_erase_at_once_get_the_right_replies(serve, cold):
    server = serve("--response-cache", "16KiB", "--response-cache-ttl", "50ms")
    prompts = [tokens(seed, 20) for seed in range(3)]
    expected = [ask(cold, prompt=prompt)[1]["choices"] for prompt in prompts]

    def act(client):
        for turn in range(15):
            which = (client + turn) % 3
            server.send(COMPLETIONS, BODY | {"prompt": prompts[which], "stream": True}).close()
            assert ask(server, prompt=prompts[which])[1]["choices"] == expected[which]
            if turn == client:
                server.erase()

    together(act, range(6))
    assert server.metrics()["kvkeep_response_cache_hits_total"] > 0


def test_the_size_is_a_limit(serve):
    server = serve("--response-cache", "16KiB")
    for seed in range(20):
        assert marks(server, prompt=tokens(seed, 50)) == ["miss", "hit"]
        assert server.metrics()[BYTES] <= 16 << 10
    assert marks(server, 1, prompt=tokens(0, 50)) == ["miss"]
    assert marks(server, max_tokens=500) == ["miss", "miss"]
    assert ask(server, max_tokens=500)[1]["usage"]["completion_tokens"] == 500


@pytest.mark.threads
def test_identical_requests_in_flight_run_once_and_outlive_the_first(serve, endless_model):
    server = serve(*CACHE, "--max-num-seqs", 1, model=endless_model)
    holder = server.send(COMPLETIONS, {"prompt": "Hi", "max_tokens": 10**6, "ignore_eos": True})
    server.wait_for_metrics(lambda found: found[RUNNING] == 1)
    first = server.send(COMPLETIONS, BODY)
    server.wait_for_metrics(lambda found: found[WAITING] == 1)
    others = [server.send(COMPLETIONS, BODY | {"stream": stream}) for stream in (False, True)]
    for _ in range(20):  # These take the same workers, so the two above have joined by then.
        server.post("/tokenize", prompt="Hi")
    first.close()
    server.wait_for_metrics(lambda found: found["vllm:request_success_total/abort"] == 1)
    assert server.metrics()[WAITING] == 1
    holder.close()
    text = others[0].result()[1]["choices"][0]["text"]
    assert "".join(chunk["choices"][0]["text"] for chunk in others[1].chunks()) == text
    assert server.metrics()["vllm:prompt_tokens_total"] == 50 + len(
        server.post("/tokenize", prompt="Hi")["tokens"]
    )


@pytest.mark.threads
def test_a_late_joiner_catches_up_and_an_abandoned_reply_is_not_kept(serve, endless_model):
    server = serve("--response-cache", "64MiB", model=endless_model)
    body = BODY | {"max_tokens": 10**6, "stream": True, "logprobs": None}
    calls = [server.send(COMPLETIONS, body)]
    early = calls[0].chunks()
    seen = "".join(next(early)["choices"][0]["text"] for _ in range(5))
    calls.append(server.send(COMPLETIONS, body))
    assert seen and next(calls[1].chunks())["choices"][0]["text"].startswith(seen)
    assert server.metrics()[RUNNING] == 1
    for call in calls:
        call.close()
    assert server.wait_until_idle()[BYTES] == 0


def test_a_reply_that_is_long_to_catch_up_with_is_joined_only_once_it_has_ended(
    serve, endless_model
):
    server = serve("--response-cache", "64MiB", model=endless_model)
    echo = {"prompt": tokens(1, 400), "echo": True, "logprobs": 20}
    assert marks(server, **echo) == ["miss", "hit"]
    body = BODY | echo | {"max_tokens": 10**6, "stream": True}
    with contextlib.closing(server.send(COMPLETIONS, body)) as first:
        chunks, seen = first.chunks(), 0
        while seen < 400:
            seen += len(next(chunks)["choices"][0]["logprobs"]["tokens"])
        with contextlib.closing(server.send(COMPLETIONS, body)) as second:
            assert second.connection.getresponse().getheader("X-Response-Cache") == "miss"
