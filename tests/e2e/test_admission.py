"""Classes, the queue's bounds, and the accounts under a mixed load."""

import contextlib
import random

import pytest
from harness import (
    BLOCK,
    CHAT,
    COMPLETIONS,
    GENERATED,
    GREEDY,
    PREEMPTIONS,
    RUNNING,
    WAITING,
    pool,
    together,
    tokens,
    user,
    wait_for,
)

ENDLESS = GREEDY | {"prompt": "Hi", "max_tokens": 10**6}
BACKGROUND_WAITING = "kvkeep_requests_waiting/background"


def hold(server, **body):
    """A call that runs until it is closed."""
    running = server.metrics()[RUNNING]
    call = server.send(COMPLETIONS, ENDLESS | body)
    server.wait_for_metrics(lambda found: found[RUNNING] > running)
    return call


@pytest.mark.parametrize("stream", [False, True])
def test_one_place_and_a_queue_of_four_refuse_fifteen_of_twenty(serve, endless_model, stream):
    server = serve("--max-num-seqs", 1, "--max-waiting-requests", 4, model=endless_model)
    calls = [server.send(COMPLETIONS, ENDLESS | {"stream": stream}) for _ in range(20)]
    refused = "kvkeep_refusals_total/queue_full"
    server.wait_for_metrics(
        lambda found: (found[refused], found[RUNNING], found[WAITING]) == (15, 1, 4)
    )
    wait_for(lambda: sum(call.has_answer() for call in calls) == 15 + stream)
    responses = [call.connection.getresponse() for call in calls if call.has_answer()]
    assert [r.getheader("Retry-After") for r in responses if r.status == 429] == ["1"] * 15


def test_a_batch_that_has_begun_is_never_refused(serve):
    server = serve("--max-num-seqs", 2, "--max-waiting-requests", 2)
    reply = server.complete([tokens(i, 8) for i in range(16)], 20)
    assert reply["usage"]["completion_tokens"] == 16 * 20


def test_a_request_that_waits_too_long_gets_429(serve, endless_model):
    server = serve("--max-num-seqs", 1, "--max-queue-time", "300ms", model=endless_model)
    with contextlib.closing(hold(server)):
        error = server.refusal(COMPLETIONS, {"prompt": "Hi", "stream": True}, 429)
    assert error["code"] == "queue_timeout"
    assert server.metrics()["kvkeep_refusals_total/queue_timeout"] == 1


@pytest.mark.parametrize("mark", [{"priority": 1}, {"service_tier": "flex"}])
def test_background_waits_above_the_watermark_and_interactive_does_not(serve, endless_model, mark):
    server = serve("--admission-watermark", 0.05, "--aging-time", "1h", model=endless_model)
    server.complete("Hi", 2, **mark)
    with contextlib.closing(hold(server, prompt=tokens(1, 2000))):
        call = server.send(COMPLETIONS, {"prompt": "Hi"} | mark)
        server.wait_for_metrics(lambda found: found[BACKGROUND_WAITING] == 1)
        server.complete("Hi", 2, priority=0, service_tier="default")
        metrics = server.metrics()
        assert metrics[BACKGROUND_WAITING] == metrics["kvkeep_background_paused"] == 1
    assert call.result()[0] == 200


@pytest.mark.parametrize("flags", [("--aging-time", "100ms"), ("--scheduling-policy", "fcfs")])
def test_background_starts_anyway_when_aged_or_with_classes_off(serve, endless_model, flags):
    server = serve("--admission-watermark", 0.05, *flags, model=endless_model)
    with contextlib.closing(hold(server, prompt=tokens(1, 2000))):
        server.complete("Hi", 2, priority=5)
        assert server.metrics()[RUNNING] == 1


@pytest.mark.threads
def test_interactive_work_preempts_background_work(serve, endless_model):
    server = serve("--max-num-seqs", 1, model=endless_model)
    with contextlib.closing(hold(server, priority=1)):
        server.complete("Hi", 2)
        generated = server.metrics()[GENERATED]
        assert server.wait_for_metrics(lambda found: found[GENERATED] > generated)[PREEMPTIONS] == 1


@pytest.mark.bulk
def test_the_blocks_add_up_through_a_thousand_mixed_requests(serve):
    server = serve(*pool(1024), "--ram-cache", "1MiB")
    states = [f"kvkeep_kv_cache_blocks/{state}" for state in ("free", "cached", "held")]

    def act(client):
        rng = random.Random(client)
        for _ in range(125):
            prompt = tokens(rng.randrange(20), rng.randrange(1, 200))
            body = {
                "prompt": prompt,
                "max_tokens": rng.randrange(1, 12),
                "priority": rng.choice([0, 1]),
            }
            kind = rng.choice(["plain", "stop", "error", "cancel", "forks", "beams"])
            if kind == "error":
                server.refusal(COMPLETIONS, body | {"prompt": tokens(1, 1024)})
            elif kind == "cancel":
                with contextlib.closing(
                    server.send(COMPLETIONS, body | ENDLESS | {"stream": True})
                ) as call:
                    next(call.chunks())
            else:
                extra = {
                    "stop": {"stop": ["a", "e"]},
                    "forks": {"n": 3},
                    "beams": {"n": 2, "use_beam_search": True},
                }
                server.post(COMPLETIONS, **body | extra.get(kind, {}))
            metrics = server.metrics()
            assert min(metrics[state] for state in states) >= 0
            assert sum(metrics[state] for state in states) == 1024 // BLOCK

    together(act, range(8))
    assert server.wait_until_idle()[states[2]] == 0
    assert server.complete(tokens(99, 1000), 24)["usage"]["total_tokens"] == 1024


def test_health_and_metrics_answer_during_a_step_and_health_fails_if_it_lasts(serve, endless_model):
    flags = "--max-num-batched-tokens", 8192, "--max-step-time", "20ms"
    server = serve(*flags, model=endless_model)
    call = server.send(COMPLETIONS, {"prompt": tokens(1, 16000), "max_tokens": 1})
    status, reply = wait_for(lambda: (found := server.get("/health"))[0] != 200 and found)
    assert (status, reply["error"]["code"]) == (503, "engine_stuck")
    assert GENERATED in server.metrics()
    assert call.result()[0] == 200
    wait_for(lambda: server.get("/health")[0] == 200)


def test_a_bad_priority_is_named(server):
    assert server.refusal(CHAT, {"messages": user("Hi"), "priority": "high"})["param"] == "priority"
