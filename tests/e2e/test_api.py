"""The shapes of replies, and what each parameter does."""

import json
import math
import os
from urllib.parse import quote

import openai
import pytest
from harness import CHAT, COMPLETIONS, GREEDY, Call, tokens, user

BODIES = {COMPLETIONS: {"prompt": "Once upon a time"}, CHAT: {"messages": user("Hello")}}
both_apis = pytest.mark.parametrize("path", BODIES)


def text_of(reply):
    choice = reply["choices"][0]
    return (
        choice["text"]
        if "text" in choice
        else choice.get("message", choice.get("delta"))["content"]
    )


def sample(server, **parameters):
    body = {"prompt": "Once", "max_tokens": 48, "ignore_eos": True} | parameters
    return text_of(server.post(COMPLETIONS, **body))


@pytest.mark.parametrize("name", ["test", "owner/näme 2:Q4_K_M", "/models/a.gguf"])
def test_the_served_model_is_retrieved_by_its_id_and_no_other(serve, name):
    server = serve("--served-model-name", name)
    models = server.client().models
    assert models.retrieve(name) == models.list().data[0]
    for safe in ("/", ""):
        assert server.get(f"/v1/models/{quote(name, safe=safe)}")[1]["id"] == name
    for other in (quote(name) + "x", quote(name[:-1]), "", "%", "%ff", "%-1"):
        status, reply = server.get(f"/v1/models/{other}")
        assert (status, reply["error"]["code"]) == (404, "model_not_found")
    assert server.call("DELETE", f"/v1/models/{quote(name)}").result()[0] == 405


def test_the_official_client_accepts_every_reply(server):
    client = server.client()
    assert [model.id for model in client.models.list()] == ["test"]
    common = {"model": "test", "max_tokens": 5, "seed": 1, "extra_body": {"ignore_eos": True}}
    chat = {"messages": user("Hi"), "logprobs": True, "top_logprobs": 2} | common
    whole = client.chat.completions.create(**chat)
    chunks = list(client.chat.completions.create(**chat, stream=True))
    completion = client.completions.create(prompt="Hi", logprobs=2, **common)
    for reply in (whole, *chunks, completion):
        type(reply).model_validate(reply.to_dict())
    assert whole.choices[0].finish_reason == completion.choices[0].finish_reason == "length"
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * 5
    assert whole.usage.completion_tokens == 5
    with pytest.raises(openai.NotFoundError) as refusal:
        client.completions.create(model="other", prompt="Hi")
    assert refusal.value.code == "model_not_found"


@both_apis
def test_usage_comes_in_one_last_chunk_without_choices(server, path):
    body = BODIES[path] | GREEDY | {"max_tokens": 7}
    usage = server.post(path, **body)["usage"]
    *chunks, last = server.stream(path, **body, stream_options={"include_usage": True})
    assert last["choices"] == []
    assert last["usage"]["total_tokens"] == usage["prompt_tokens"] + 7
    assert "cached_tokens" in last["usage"]["prompt_tokens_details"]
    assert [chunk["usage"] for chunk in chunks] == [None] * 8
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * 7 + ["length"]
    assert {chunk["id"] for chunk in chunks} == {last["id"]}
    assert all(chunk["choices"] and "usage" not in chunk for chunk in server.stream(path, **body))


def test_each_token_has_its_chunk_though_the_engine_shares_one_cpu_with_the_workers(serve):
    one_cpu = {min(os.sched_getaffinity(0))}
    server = serve(preexec_fn=lambda: os.sched_setaffinity(0, one_cpu))
    streams = (server.stream(COMPLETIONS, prompt=[1], max_tokens=7, **GREEDY) for _ in range(50))
    assert {len(chunks) for chunks in streams} == {8}


def test_any_bytes_become_the_same_valid_text_streamed_or_not(server):
    body = BODIES[CHAT] | {"max_tokens": 1500, "temperature": 2, "seed": 3, "ignore_eos": True}
    choice = server.post(CHAT, **body, logprobs=True, skip_special_tokens=False)["choices"][0]
    text = choice["message"]["content"]
    raw = b"".join(bytes(entry["bytes"]) for entry in choice["logprobs"]["content"])
    assert text == raw.decode(errors="replace")
    assert "\ufffd" in text
    assert any("\x7f" < character < "\ufffd" for character in text), "one made of several tokens"
    assert "".join(map(text_of, server.stream(CHAT, **body, skip_special_tokens=False))) == text


@both_apis
def test_a_stop_string_that_spans_tokens_is_never_shown(server, path):
    body = BODIES[path] | {"max_tokens": 60, "seed": 5, "ignore_eos": True}
    full = text_of(server.post(path, **body))
    stop = full[20:29]
    for stops in (stop, ["never said", stop]):
        reply = server.post(path, **body, stop=stops)
        chunks = server.stream(path, **body, stop=stops)
        assert text_of(reply) == "".join(map(text_of, chunks)) == full[: full.index(stop)]
        for ending in (reply, chunks[-1]):
            assert ending["choices"][0]["finish_reason"] == "stop"
    held_to_the_end = server.stream(path, **body, stop=full + "!")
    *early, last = map(text_of, held_to_the_end)  # A busy server joins tokens into one chunk.
    assert ("".join(early), last) == ("", full)


def test_the_end_token_stops_a_reply_unless_it_is_ignored(server):
    body = {"prompt": "Once", "max_tokens": 8000, "temperature": 2, "seed": 1, "logprobs": 0}
    reply = server.post(COMPLETIONS, **body)
    assert reply["choices"][0]["finish_reason"] == "stop"
    assert reply["choices"][0]["logprobs"]["tokens"][-1] in ("<|im_end|>", "<|endoftext|>")
    longer = body | {"max_tokens": reply["usage"]["completion_tokens"] + 5, "ignore_eos": True}
    assert server.post(COMPLETIONS, **longer)["choices"][0]["finish_reason"] == "length"
    assert "<|" not in sample(server, **longer)
    assert "<|" in sample(server, **longer, skip_special_tokens=False)


def test_completion_log_probabilities_have_offsets_and_distinct_alternatives(server):
    choice = server.complete("Once", 40, logprobs=20)["choices"][0]
    found = choice["logprobs"]
    keys = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
    rows = list(zip(*(found[key] for key in keys), strict=True))
    assert len(rows) == 40
    after_whole_character = True
    for token, logprob, top, offset in rows:
        assert len(top) == 20
        assert top[token] == logprob == max(top.values())
        assert sum(map(math.exp, top.values())) < 1.001
        whole = not token.startswith(("bytes:", "<|"))
        if whole and after_whole_character:
            assert choice["text"].startswith(token, offset)
        after_whole_character = whole


def test_chat_and_completion_agree_on_the_tokens_that_tokenize_gives(server):
    prompt = server.post("/tokenize", messages=user("Hello"), return_token_strs=True)
    assert (
        "".join(prompt["token_strs"])
        == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    )
    assert (prompt["count"], prompt["max_model_len"]) == (len(prompt["tokens"]), 8192)
    assert (
        server.post("/tokenize", prompt="".join(prompt["token_strs"]))["tokens"] == prompt["tokens"]
    )
    closed = server.post("/tokenize", messages=user("Hello"), add_generation_prompt=False)
    assert closed["count"] < prompt["count"]

    entries = server.chat(user("Hello"), 9, logprobs=True, top_logprobs=3)["choices"][0]["logprobs"]
    expected = server.complete(prompt["tokens"], 9, logprobs=3)["choices"][0]["logprobs"]
    assert [entry["logprob"] for entry in entries["content"]] == expected["token_logprobs"]
    tops = [[other["logprob"] for other in entry["top_logprobs"]] for entry in entries["content"]]
    assert tops == [list(top.values()) for top in expected["top_logprobs"]]


def test_a_seed_repeats_a_sample(server):
    assert sample(server, seed=7) == sample(server, seed=7) != sample(server, seed=8)
    assert sample(server) != sample(server)
    assert sample(server, seed=-1) != sample(server, seed=-1)


@pytest.mark.parametrize(
    "narrow", [{"top_k": 1}, {"top_p": 0}, {"top_p": 1e-6}, {"min_p": 1}, {"temperature": 1e-40}]
)
def test_each_filter_can_narrow_a_sample_to_the_likeliest_token(server, narrow):
    assert (
        sample(server, seed=1, **narrow) == sample(server, temperature=0) != sample(server, seed=1)
    )


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_each_penalty_reduces_repetition(server, name):
    def distinct(**penalty):
        reply = server.complete("Once", 300, logprobs=0, **penalty)
        return len(set(reply["choices"][0]["logprobs"]["tokens"]))

    assert distinct(**{name: 2}) > distinct()


def test_limits_on_length_default_as_openais_do(server):
    def length(path, **limits):
        return server.post(path, **BODIES[path], **GREEDY, **limits)["usage"]["completion_tokens"]

    assert length(COMPLETIONS) == length(COMPLETIONS, max_tokens=None) == 16
    assert length(CHAT, max_tokens=3) == length(CHAT, max_tokens=9, max_completion_tokens=3) == 3


def test_a_chat_without_a_limit_runs_to_the_end_of_the_context(serve):
    reply = serve("--max-model-len", 100).post(CHAT, **BODIES[CHAT], **GREEDY)
    assert reply["usage"]["total_tokens"] == 100


def test_each_prompt_of_a_batch_gets_its_own_choice(server):
    prompts = ["One", tokens(1, 40), "Three"]
    alone = [text_of(server.complete(prompt, 6)) for prompt in prompts]
    assert text_of(server.complete(prompts[:1], 6)) == alone[0]
    reply = server.complete(prompts, 6)
    assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == list(
        enumerate(alone)
    )
    assert reply["usage"]["completion_tokens"] == 18
    streamed = [""] * 3
    for chunk in server.stream(COMPLETIONS, prompt=prompts, max_tokens=6, **GREEDY):
        streamed[chunk["choices"][0]["index"]] += text_of(chunk)
    assert streamed == alone


def test_a_body_with_a_byte_order_mark_and_a_query_string_is_read(server):
    body = json.dumps({"prompt": "né"}, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    found = server.send("/tokenize?api-version=1", body.encode("utf-8-sig")).result()
    assert found == (200, server.post("/tokenize", prompt="né"))


def test_health_and_wrong_routes(server):
    assert server.get("/health") == (200, {"status": "ok"})
    assert Call(server.address, "HEAD", "/metrics", None).result() == (200, "")
    assert "/v1/embeddings" in server.refusal("/v1/embeddings", {}, 404)["message"]
    assert "GET" in server.refusal("/health", {}, 405)["message"]


def test_sentencepiece_prompts_have_one_bos_and_replies_keep_their_spaces(
    serve, sentencepiece_model
):
    server = serve(model=sentencepiece_model)
    plain = server.post("/tokenize", prompt="hi")["tokens"]
    assert plain[0] == 1
    assert server.post("/tokenize", messages=user("hi"))["tokens"] == plain
    assert server.post("/tokenize", prompt="hi", add_special_tokens=False)["tokens"] == plain[1:]

    word = server.post("/tokenize", prompt="a")["tokens"][-1]
    assert server.complete("hi", 2, logit_bias={word: 100})["choices"][0]["text"] == " a a"

    error = server.refusal(CHAT, {"messages": [{"role": "assistant", "content": "hi"}]})
    assert error["param"] == "messages"
    assert "A user speaks last" in error["message"]
