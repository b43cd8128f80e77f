"""`echo` and `prompt_logprobs`. A prompt's log-probabilities are the same bits however it ran."""

import pytest
from harness import (
    CHAT,
    COMPLETIONS,
    GREEDY,
    MODELS,
    PREEMPTIONS,
    cached,
    pool,
    tokens,
    user,
)

ECHO = {"echo": True, "logprobs": 3}


def echoed(server, prompt, max_tokens=1, **extra):
    return server.complete(prompt, max_tokens, **ECHO | extra)


def logprobs(reply):
    return reply["choices"][0]["logprobs"]


def test_a_token_has_one_log_probability_whether_it_is_echoed_or_generated(server):
    prompt = tokens("echo", 40)
    found = logprobs(echoed(server, prompt, 2))
    assert (found["token_logprobs"][0], found["top_logprobs"][0]) == (None, None)
    assert {len(column) for column in found.values()} == {42}
    for at in (1, 16, 17, 39):
        forced = logprobs(server.complete(prompt[:at], 1, logprobs=3, logit_bias={prompt[at]: 100}))
        for key in ("tokens", "token_logprobs", "top_logprobs"):
            assert found[key][at] == forced[key][0]
    reply = logprobs(server.complete(prompt, 2, logprobs=3))
    assert found["token_logprobs"][40:] == reply["token_logprobs"]


@pytest.mark.parametrize("name", ["llama", "granitehybrid"])
def test_scores_are_the_same_cold_warm_chunked_and_batched(serve, name):
    model = MODELS / f"{name}.gguf"
    uncached = serve("--no-enable-prefix-caching", model=model)
    chunked = serve("--max-num-batched-tokens", 23, model=model)
    prompts = [[*tokens("context", 100), choice, 7] for choice in range(4)]
    expected = [echoed(uncached, prompt)["choices"][0] for prompt in prompts]

    chunked.complete(prompts[0], 1)  # Its KV is cached, and its scores are not.
    for prompt, choice, hit in zip(prompts[:2], expected, (0, 96), strict=False):
        reply = echoed(chunked, prompt)
        assert (reply["choices"], cached(reply)) == ([choice], hit)
    assert chunked.metrics()["kvkeep_missed_tokens_total/not_scored"] == 96
    batch = echoed(chunked, prompts, cache_salt="new")
    assert [choice | {"index": 0} for choice in batch["choices"]] == expected
    assert cached(batch) == 3 * 96
    chunked.erase()
    assert cached(echoed(chunked, prompts[0])) == 0


def test_preemption_changes_no_score(serve, cold):
    small = serve(*pool(416), "--max-num-batched-tokens", 32)
    prompts = [tokens(seed, 90) for seed in range(4)]
    assert echoed(small, prompts, 120)["choices"] == echoed(cold, prompts, 120)["choices"]
    assert small.metrics()[PREEMPTIONS] > 0


def test_with_no_token_to_generate_a_reply_is_its_prompt(server):
    text = "Ünïcode <|im_end|> €, and so on. " * 20
    reply = echoed(server, text, 0, n=2)
    assert reply["usage"]["completion_tokens"] == 0
    first, second = reply["choices"]
    assert (first["text"], first["finish_reason"]) == (text, "length")
    assert second == first | {"index": 1}
    found = first["logprobs"]
    assert len(found["tokens"]) == reply["usage"]["prompt_tokens"]
    for token, offset in zip(found["tokens"], found["text_offset"], strict=True):
        assert token.startswith("bytes:") or text.startswith(token, offset)
    ids = server.post("/tokenize", prompt=text)["tokens"]
    assert echoed(server, ids, 0)["choices"] == [first]
    assert server.post("/detokenize", tokens=ids) == {"prompt": text}
    plain = server.complete(text, 3, echo=True)["choices"][0]
    assert plain["text"] == text + server.complete(text, 3)["choices"][0]["text"]
    assert plain["logprobs"] is None


def test_what_a_tokenizer_adds_is_not_in_the_text(serve, sentencepiece_model):
    server = serve(model=sentencepiece_model)
    choice = echoed(server, "AB", 1)["choices"][0]
    assert choice["text"].startswith("AB")
    offsets = choice["logprobs"]["text_offset"]
    assert (offsets[:2], offsets[-1]) == ([0, 0], 2)
    ids = server.post("/tokenize", prompt="A B", add_special_tokens=False)["tokens"]
    assert server.post("/detokenize", tokens=ids) == {"prompt": "A B"}
    bos = server.get("/tokenizer_info")[1]["bos_token"]
    assert server.post("/detokenize", tokens=[1]) == {"prompt": bos}


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_a_stream_adds_up_to_the_whole_reply(server, max_tokens):
    # The long prompt is last, since what comes before the last is submitted is sent as one part.
    body = {"prompt": [tokens(2, 1), tokens(1, 200)], "max_tokens": max_tokens} | ECHO | GREEDY
    chunks = [chunk["choices"][0] for chunk in server.stream(COMPLETIONS, **body)]
    for whole in server.post(COMPLETIONS, **body)["choices"]:
        own = [chunk for chunk in chunks if chunk["index"] == whole["index"]]
        assert "".join(chunk["text"] for chunk in own) == whole["text"]
        assert own[-1]["finish_reason"] == "length"
        parts = [chunk["logprobs"] for chunk in own if chunk["logprobs"]]
        assert max(len(part["tokens"]) for part in parts) <= 64
        for key, column in whole["logprobs"].items():
            assert [entry for part in parts for entry in part[key]] == column


def test_prompt_logprobs_are_listed_by_token_id_with_ranks(server):
    prompt = server.post("/tokenize", messages=user("Hello"))["tokens"]
    choice = echoed(server, prompt, logprobs=5, prompt_logprobs=2)["choices"][0]
    listed = choice["prompt_logprobs"]
    assert listed[0] is None
    expected = choice["logprobs"]["token_logprobs"][1:-1]
    for token, logprob, entry in zip(prompt[1:], expected, listed[1:], strict=True):
        own = entry[str(token)]
        assert own["logprob"] == logprob
        ranked = sorted(entry.values(), key=lambda each: -each["logprob"])
        assert [each["rank"] for each in ranked] == sorted({1, 2, own["rank"]})
    assert server.chat(user("Hello"), 1, prompt_logprobs=2)["prompt_logprobs"] == listed
    chat = server.chat(user("Hello"), 1, echo=True, logprobs=True, top_logprobs=2)
    assert chat["prompt_logprobs"] == listed
    assert (
        chat["choices"] == server.chat(user("Hello"), 1, logprobs=True, top_logprobs=2)["choices"]
    )


def test_the_response_cache_keeps_echoes_apart_and_whole(serve):
    server = serve("--response-cache", "4MiB")
    prompt = tokens(3, 20)
    extras = [{}, {"echo": True}, ECHO, ECHO | {"prompt_logprobs": 1}, {"prompt_logprobs": 0}]
    firsts = [server.complete(prompt, 2, **extra) for extra in extras]
    for extra, first in zip(extras, firsts, strict=True):
        again = server.complete(prompt, 2, **extra)
        assert cached(first) < cached(again) == len(prompt)
        assert again["choices"] == first["choices"]


def test_an_echo_is_limited_in_bytes_too(serve, tmp_path, endless_model):
    (tmp_path / "template.jinja").write_text("{{ messages[0].content | trim }}")
    server = serve("--chat-template", tmp_path / "template.jinja", model=endless_model)
    text = "x" + " " * 2**18
    body = {"messages": user(text), "add_generation_prompt": False, "echo": True, "max_tokens": 1}
    assert server.post(CHAT, **body)["choices"][0]["message"]["content"].startswith(text)
    error = server.refusal(CHAT, body | {"n": 128})
    assert error["param"] == "echo" and "bytes" in error["message"]


@pytest.mark.parametrize(
    ("path", "change", "param"),
    [
        (COMPLETIONS, {"max_tokens": 0}, "max_tokens"),
        (COMPLETIONS, {"prompt_logprobs": 21}, "prompt_logprobs"),
        (CHAT, {"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        (COMPLETIONS, {"echo": True, "use_beam_search": True}, "echo"),
        (COMPLETIONS, {"echo": True, "logprobs": 20, "n": 128, "prompt": [1] * 2000}, "echo"),
        ("/detokenize", {"tokens": [1, 10**6]}, "tokens[1]"),
        ("/detokenize", {}, "tokens"),
    ],
)
def test_what_cannot_be_echoed_is_refused_by_name(server, path, change, param):
    base = {"messages": user("Hi")} if path == CHAT else {"prompt": "Hi"}
    assert server.refusal(path, base | change)["param"] == param
