"""The cache and the scheduler, as a client sees them."""

import itertools

import pytest
from harness import (
    BLOCK,
    CACHED,
    CHAT,
    COMPLETIONS,
    COMPUTED,
    FREE,
    GENERATED,
    GREEDY,
    HELD,
    KV_BYTES_PER_TOKEN,
    MODELS,
    PREEMPTIONS,
    RUNNING,
    WAITING,
    cached,
    pool,
    together,
    tokens,
    user,
)

ENDLESS = GREEDY | {"max_tokens": 10**6}


def test_a_short_request_does_not_displace_a_long_prompt(serve):
    server = serve()
    document = tokens(1, 2000)
    assert cached(server.complete(document, 4)) == 0
    assert cached(server.complete(tokens(2, 20), 4)) == 0
    assert cached(server.complete(document + tokens(3, 30), 4)) == len(document)


@pytest.mark.parametrize("model", ["llama", "gemma3", "gpt2"])
def test_a_hit_gives_the_same_log_probabilities(serve, model):
    server = serve(model=MODELS / f"{model}.gguf")
    first, second = (server.complete(tokens(1, 200), 16, logprobs=5) for _ in range(2))
    assert (cached(first), cached(second)) == (0, 192)
    assert first["choices"] == second["choices"]


@pytest.mark.bulk
def test_requests_that_overflow_the_pool_all_finish_as_they_would_alone(serve, cold):
    server = serve(*pool(2048))
    body = GREEDY | {"max_tokens": 600, "logprobs": 0, "stream": True}
    with server.paused():
        calls = [server.send(COMPLETIONS, body | {"prompt": tokens(i, 600)}) for i in range(4)]
    for i, chunks in enumerate(together(lambda call: list(call.chunks()), calls)):
        alone = cold.complete(tokens(i, 600), 600, logprobs=0)["choices"][0]
        choices = [chunk["choices"][0] for chunk in chunks]
        assert "".join(choice["text"] for choice in choices) == alone["text"]
        logprobs = [choice["logprobs"]["token_logprobs"][0] for choice in choices[:-1]]
        assert logprobs == alone["logprobs"]["token_logprobs"]
    metrics = server.metrics()
    assert metrics[PREEMPTIONS] > 0
    assert (metrics[GENERATED], metrics[HELD]) == (2400, 0)


def test_a_prompt_larger_than_the_pool_is_refused_with_both_counts(serve):
    server = serve(*pool(2048))
    for stream in (False, True):
        error = server.refusal(COMPLETIONS, {"prompt": tokens(1, 3000), "stream": stream})
        assert (error["code"], error["param"]) == ("context_length_exceeded", "prompt")
        assert "maximum context length is 2048" in error["message"]
        assert "3000" in error["message"]
    assert server.metrics()[COMPUTED] == 0
    reply = server.complete(tokens(1, 2047), 100)
    assert reply["usage"]["total_tokens"] == 2048
    assert reply["choices"][0]["finish_reason"] == "length"


@pytest.mark.bulk
def test_max_tokens_reserves_nothing(serve):
    server = serve(*pool(4096), "--max-model-len", 4096)
    body = GREEDY | {"max_tokens": 65535}
    with server.paused():
        calls = [server.send(COMPLETIONS, body | {"prompt": tokens(i, 1000)}) for i in range(2)]
    server.wait_for_metrics(lambda found: found[RUNNING] == 2)
    for status, reply in together(lambda call: call.result(), calls):
        assert (status, reply["usage"]["total_tokens"]) == (200, 4096)


@pytest.mark.bulk
def test_chats_through_a_small_pool_with_cancels_equal_cold(serve, cold):
    server = serve(*pool(1024))
    chats = [[{"role": "system", "content": "Repeat the marker. " * 8}] for _ in range(16)]

    def leave_after_a_token(call):
        next(call.chunks())
        call.close()

    for turn in range(3):
        for marker, messages in enumerate(chats):
            messages += user(f"The marker is {marker}, in turn {turn}.")
        # The last replies are longer than the scheduler has learnt to expect.
        common = GREEDY | {"max_tokens": 500 if turn == 2 else 40, "logprobs": True}
        bodies = [common | {"messages": chat} for chat in chats]
        with server.paused():
            doomed = [server.send(CHAT, b | ENDLESS | {"stream": True}) for b in bodies[turn::3]]
            calls = [server.send(CHAT, body) for body in bodies]
        together(leave_after_a_token, doomed)
        replies = [call.result()[1]["choices"][0] for call in calls]
        assert replies == [cold.post(CHAT, **body)["choices"][0] for body in bodies]
        assert len(set(map(str, replies))) == 16, "the marker must matter"
        for messages, reply in zip(chats, replies, strict=True):
            messages.append(reply["message"])
    metrics = server.wait_until_idle()
    assert metrics[PREEMPTIONS] > 0
    assert metrics["vllm:prefix_cache_hits_total"] > 0
    assert (metrics[HELD], metrics[FREE] + metrics[CACHED]) == (0, 1024 * KV_BYTES_PER_TOKEN)


# Flags, the length of the prompt of the client that leaves, and how the metrics show its state.
# The bystander has a prompt of one block, and was generating before that client came.
STATES = {
    "queued": (("--max-num-seqs", 1), 100, lambda m: m[WAITING] == 1 and m[PREEMPTIONS] == 0),
    "prefill": (("--max-num-batched-tokens", 4), 20000, lambda m: m[RUNNING] == 2),
    "decode": ((), 100, lambda m: m[RUNNING] == 2 and m[COMPUTED] - m[GENERATED] >= 100),
    "preempted": (pool(8192), 5000, lambda m: m[WAITING] == 1 and m[PREEMPTIONS] > 0),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("state", STATES)
def test_a_client_that_leaves_frees_its_blocks_and_disturbs_nobody(
    serve, endless_model, state, stream
):
    flags, prompt_length, reached = STATES[state]
    server = serve(*flags, model=endless_model)
    prompt = tokens(1, BLOCK)
    bystander = server.send(
        COMPLETIONS, ENDLESS | {"prompt": prompt, "stream": True, "logprobs": 0}
    )
    chunks = bystander.chunks()
    seen = [next(chunks)]

    leaver = server.send(
        COMPLETIONS, ENDLESS | {"prompt": tokens(2, prompt_length), "stream": stream}
    )
    server.wait_for_metrics(reached)
    leaver.close()
    after = server.wait_for_metrics(lambda m: (m[RUNNING], m[WAITING]) == (1, 0))
    if state == "prefill":
        assert after[COMPUTED] < prompt_length
    assert after[HELD] <= (len(prompt) + after[GENERATED] + BLOCK) * KV_BYTES_PER_TOKEN

    seen += itertools.islice(chunks, int(after[GENERATED]) + 20)
    bystander.close()
    idle = server.wait_until_idle()
    assert idle[HELD] == idle["vllm:kv_cache_usage_perc"] == 0
    alone = server.complete(prompt, len(seen), logprobs=0)
    logprobs = [chunk["choices"][0]["logprobs"]["token_logprobs"][0] for chunk in seen]
    assert logprobs == alone["choices"][0]["logprobs"]["token_logprobs"]
    only_that = len(prompt) - cached(alone) + len(seen) - 1
    assert server.metrics()[COMPUTED] == idle[COMPUTED] + only_that


def test_a_retry_reuses_the_half_of_a_prefill_that_was_done(serve):
    server = serve("--max-num-batched-tokens", 4)
    prompt = tokens(1, 6000)
    call = server.send(COMPLETIONS, {"prompt": prompt})
    server.wait_for_metrics(lambda found: found[COMPUTED] >= 3000)
    call.close()
    done = server.wait_until_idle()[COMPUTED]
    assert done < len(prompt)
    assert cached(server.complete(prompt, 1)) == done // BLOCK * BLOCK


def test_content_as_a_string_and_as_a_text_part_is_one_prompt(server):
    text = "The same words, in two shapes. " * 10
    first = server.chat(user(text), 4)
    second = server.chat(user([{"type": "text", "text": text}]), 4)
    assert second["usage"]["prompt_tokens"] == first["usage"]["prompt_tokens"]
    assert cached(first) < BLOCK
    assert cached(second) >= second["usage"]["prompt_tokens"] - BLOCK


def test_only_requests_with_the_same_salt_share(server):
    prompt = tokens(4, 100)
    salts = ["a", "b", None, "a"]
    assert [cached(server.complete(prompt, 1, cache_salt=salt)) for salt in salts] == [0, 0, 0, 96]


def test_a_cold_prefix_that_many_send_at_once_is_computed_once(serve):
    server = serve()
    replies = together(lambda i: server.complete(tokens(0, 1024) + tokens(i + 1, 8), 1), range(16))
    metrics = server.metrics()
    assert metrics[COMPUTED] == 1024 + 16 * 8
    assert metrics["vllm:prefix_cache_queries_total"] == 16 * 1032
    assert metrics["vllm:prefix_cache_hits_total"] == sum(map(cached, replies)) == 15 * 1024
