"""What agents send besides tool calls, and that the server never spoils their prefixes."""

import json

import anthropic
import make_models
import pytest
from agents import MESSAGES, TEMPLATES, anthropic_client, closed, openai_tools
from harness import (
    BLOCK,
    CHAT,
    COMPLETIONS,
    COMPUTED,
    GREEDY,
    LLAMA,
    Server,
    cached,
    pool,
    run,
    tokens,
    user,
)

HERMES = TEMPLATES / "hermes.jinja"
HEADER = "x-anthropic-billing-header: cc_version=2; cch={};"
PREFILL = {"role": "assistant", "content": "It is ("}


@pytest.fixture(scope="module")
def tooled():
    with Server("--chat-template", HERMES, "--response-cache", "1MiB") as server:
        yield server


def rendered(server, **body):
    return "".join(server.post("/tokenize", return_token_strs=True, **body)["token_strs"])


def test_each_of_18_turns_computes_only_its_new_tokens_and_a_block(real_server):
    messages, known = [], 0
    for turn in range(18):
        messages += user(f"Turn {turn} of 18: what follows {turn}?")
        before = real_server.wait_until_idle()[COMPUTED]
        reply = real_server.chat(messages, 6, ignore_eos=False)
        usage = reply["usage"]
        computed = real_server.wait_until_idle()[COMPUTED] - before
        assert computed <= usage["total_tokens"] - known + BLOCK
        assert turn == 0 or cached(reply) >= known - BLOCK > 0
        known = usage["total_tokens"]
        messages.append(reply["choices"][0]["message"])


def second_request_computes(server, system_of):
    for value in ["1a2b3", "4c5d6"]:
        body = {"system": system_of(HEADER.format(value)), "messages": user("Hi"), "max_tokens": 1}
        usage = server.post(MESSAGES, **body)["usage"]
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] > 4000
    return usage["input_tokens"]


def test_the_billing_header_is_dropped_unless_a_flag_keeps_it(server, serve):
    rules = "Rule. " * 1000

    def blocks(header):
        return [{"type": "text", "text": text} for text in (header, rules)]

    assert second_request_computes(server, blocks) <= BLOCK
    assert second_request_computes(server, lambda header: f"{header.title()}\r\n{rules}") <= BLOCK
    assert second_request_computes(serve("--keep-billing-header"), blocks) > 4000


def test_the_billing_header_is_dropped_only_from_the_top_of_a_system_prompt(server):
    def keeps(role, text):
        return HEADER in rendered(server, messages=[{"role": role, "content": text}])

    assert not keeps("system", f"{HEADER}\nRules") and not keeps("developer", HEADER)
    assert keeps("user", f"{HEADER}\nRules") and keeps("system", f"Rules\n{HEADER}")


def test_a_tools_keys_keep_their_order_across_a_restart(serve, tmp_path):
    schema = closed(z={"type": "string"}, a={"type": "string"}, m={"type": "string"})
    tools = openai_tools({"f": schema})
    flags = "--chat-template", HERMES, "--disk-cache", tmp_path, "--disk-cache-size", "16MiB"
    flags += "--cache-timeout", "1m"
    for start in range(2):
        server = serve(*flags)
        assert json.dumps(tools[0]) in rendered(server, messages=user("Hi"), tools=tools)
        for request in range(10):
            reply = server.chat(user("Hi"), 1, tools=tools)
            full_hit = cached(reply) >= reply["usage"]["prompt_tokens"] - BLOCK
            assert full_hit == (start + request > 0)
        server.stop()


def test_a_models_second_template_renders_only_chats_with_tools(serve, tmp_path):
    model = make_models.Builder(tmp_path / "model.gguf", "llama")
    make_models.dense(model)
    model.writer.add_string("tokenizer.chat_template.tool_use", HERMES.read_text())
    model.write()
    server = serve(model=tmp_path / "model.gguf")
    assert "<tool_call>" in rendered(server, messages=user("Hi"), tools=openai_tools())
    assert rendered(server, messages=user("Hi")).startswith("<|im_start|>user")


def test_a_flag_names_the_format_that_a_template_does_not_show(serve, tmp_path):
    shown = "{{ tools | tojson }}{% for m in messages %}{{ m.tool_calls }}{% endfor %}"
    (tmp_path / "plain.jinja").write_text(shown + make_models.CHATML)
    server = serve("--tool-call-parser", "llama3_json", "--chat-template", tmp_path / "plain.jinja")
    force = {"type": "function", "function": {"name": "add"}}
    reply = server.post(CHAT, messages=user("Hi"), tools=openai_tools(), tool_choice=force, seed=1)
    [call] = reply["choices"][0]["message"]["tool_calls"]
    assert list(json.loads(call["function"]["arguments"])) == ["z", "a"]


def with_call(**call):
    return [*user("Hi"), {"role": "assistant", "content": None, "tool_calls": [call]}]


@pytest.mark.parametrize("arguments", ["", None, '{"a": ', "[1]", "[" * 5000, {"a": 1}])
def test_an_old_call_with_any_arguments_is_accepted(tooled, arguments):
    messages = with_call(function={"name": "old_call", "arguments": arguments})
    assert "old_call" in rendered(tooled, messages=messages)


def strict(schema):
    return {"type": "json_schema", "json_schema": {"name": "s", "strict": True, "schema": schema}}


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"messages": with_call(id="1")}, "messages[1].tool_calls[0].function"),
        ({"messages": with_call(function={"name": 5})}, "messages[1].tool_calls[0].function.name"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
        ({"tools": openai_tools({'a"': {}})}, "tools[0].function.name"),
        ({"tools": openai_tools() * 2}, "tools[2].function.name"),
        ({"tools": openai_tools({"f": []})}, "tools[0].function.parameters"),
        ({"tool_choice": "always"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}},
         "tool_choice.function.name"),
        ({"chat_template_kwargs": {"messages": 1}}, "chat_template_kwargs.messages"),
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"logit_bias": {"1000000": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 101}}, "logit_bias.1"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"response_format": strict(closed(a={"if": {"type": "null"}, "then": False}))},
         "response_format.json_schema.schema.properties.a.if"),
        ({"response_format": {"type": "json_object"}, "use_beam_search": True}, "use_beam_search"),
    ],
)  # fmt: skip
def test_a_bad_field_of_an_agents_chat_is_named(tooled, change, param):
    error = tooled.refusal(CHAT, {"messages": user("Hi"), "max_tokens": 1} | change)
    assert error["param"] == param and f"'{param}'" in error["message"]


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_random_model_is_held_to_a_schema(tooled, temperature):
    schema = closed(
        z={"type": "string", "pattern": "^[a-c]{2}é$"},
        a={
            "type": "array",
            "items": {"type": "integer", "minimum": 7, "maximum": 12},
            "maxItems": 3,
        },
        m={"type": ["string", "null"], "maxLength": 5},
    )
    ask = {"messages": user("Hi"), "temperature": temperature, "n": 8, "seed": 1}
    for choice in tooled.post(CHAT, **ask, response_format=strict(schema))["choices"]:
        value = json.loads(choice["message"]["content"])
        assert list(value) == ["z", "a", "m"] and choice["finish_reason"] == "stop"
        assert value["z"].strip("abc") == "é" and len(value["m"] or "") <= 5
        assert len(value["a"]) <= 3 and all(7 <= number <= 12 for number in value["a"])


def test_the_response_cache_tells_formats_and_biases_apart(tooled):
    def text(**extra):
        reply = tooled.chat(user("JSON"), 2, **extra)
        return reply["choices"][0]["message"]["content"]

    as_json = {"response_format": {"type": "json_object"}}
    assert not text().startswith("{") and text(**as_json).startswith("{")
    assert text(**as_json, logit_bias={ord("}"): 100}) == "{}"
    assert text(logit_bias={ord("A"): 100}) == "AA" and text(logit_bias={ord("B"): 100}) == "BB"


def test_a_bias_bans_a_token_and_leaves_the_log_probabilities_alone(server):
    def top(**extra):
        reply = server.post(COMPLETIONS, prompt="a", max_tokens=1, logprobs=2, **GREEDY | extra)
        return reply["choices"][0]["text"], reply["choices"][0]["logprobs"]["token_logprobs"][0]

    text, logprob = top()
    [token] = server.post("/tokenize", prompt=text)["tokens"]
    assert top(logit_bias={token: 5}) == (text, logprob)
    assert top(logit_bias={token: -100})[1] < logprob


def test_a_stream_of_messages_starts_with_its_usage(tooled):
    api = anthropic_client(tooled).messages
    ask = {"model": "claude", "messages": user("usage " * 40), "max_tokens": 3}
    count = api.count_tokens(model="claude", messages=ask["messages"]).input_tokens
    computed = []
    for extra in [{"seed": 1}, {"seed": 2}, {"seed": 2}]:
        start, *rest = api.create(**ask, stream=True, extra_body=extra | {"ignore_eos": True})
        assert [event.type for event in rest[-2:]] == ["message_delta", "message_stop"]
        assert (rest[-2].delta.stop_reason, rest[-2].usage.output_tokens) == ("max_tokens", 3)
        usage = start.message.usage
        assert usage.input_tokens + usage.cache_read_input_tokens == count
        computed.append(usage.input_tokens)
    assert computed[0] > 100 and 0 < computed[1] <= BLOCK and computed[2] == 0


def test_a_reply_goes_on_from_a_prefill(server):
    prompt = rendered(server, messages=user("Hi")) + PREFILL["content"]
    expected = server.complete(prompt, 8)
    body = {"system": "", "messages": [*user("Hi"), PREFILL]}
    reply = server.post(MESSAGES, **body, **GREEDY, max_tokens=8)
    assert reply["content"] == [{"type": "text", "text": expected["choices"][0]["text"]}]
    count = expected["usage"]["prompt_tokens"]
    assert server.post(f"{MESSAGES}/count_tokens", **body)["input_tokens"] == count
    assert server.post("/v1/cache/explain", **body)["prompt_tokens"] == count


def test_a_limit_of_no_tokens_only_warms_the_cache(tooled):
    api = anthropic_client(tooled).messages
    ask = {"model": "claude", "messages": user("warm " * 40)}
    reply = api.create(**ask, max_tokens=0)
    assert (reply.content, reply.stop_reason, reply.usage.output_tokens) == ([], "max_tokens", 0)
    assert reply.usage.input_tokens > 100
    assert api.create(**ask, max_tokens=1).usage.input_tokens <= BLOCK
    assert tooled.refusal(CHAT, {"messages": user("Hi"), "max_tokens": 0})["param"] == "max_tokens"


@pytest.mark.parametrize("marked", [False, True])
def test_cache_control_keeps_the_marked_prefix_through_a_flood(serve, marked):
    server = serve(*pool(1024), "--eviction-policy", "lru")
    system = {"type": "text", "text": "Rule. " * 40}
    alone = server.post(f"{MESSAGES}/count_tokens", system=[system], messages=user(""))
    system |= {"cache_control": {"type": "ephemeral"}} if marked else {}
    body = {"system": [system], "messages": user("Ask. " * 40), "max_tokens": 1}
    server.post(MESSAGES, **body)
    for seed in range(5):
        server.complete(tokens(seed, 300), 1)
    hit = server.post(MESSAGES, **body)["usage"]["cache_read_input_tokens"]
    assert alone["input_tokens"] - 2 * BLOCK <= hit <= alone["input_tokens"] if marked else hit == 0


def test_anthropics_client_gets_errors_in_its_own_shape(serve):
    server = serve("--api-key", "right", "--max-model-len", 64)

    def refusal(kind, api_key="right", **change):
        ask = {"model": "claude", "messages": user("Hi"), "max_tokens": 1} | change
        with pytest.raises(kind) as caught:
            anthropic_client(server, api_key).messages.create(**ask)
        assert caught.value.body["type"] == "error"
        return "{type}: {message}".format(**caught.value.body["error"])

    assert refusal(anthropic.AuthenticationError, "wrong").startswith("authentication_error")
    as_json = {"output_config": {"format": {"type": "json_schema", "schema": closed()}}}
    for change, cause in [
        ({"messages": user("long " * 99)}, "invalid_request_error: prompt is too long"),
        ({"messages": user([{"type": "image"}])}, "'messages[0].content[0].type'"),
        ({"messages": [PREFILL]}, "follows another"),
        ({"messages": [*user("Hi"), PREFILL], "extra_body": as_json}, "prefilled"),
        ({"max_tokens": 0, "stream": True}, "'stream'"),
        ({"extra_body": {"stop": "a"}}, "'stop'"),
        ({"cache_control": {"type": "ephemeral", "ttl": "9d"}}, "'cache_control.ttl'"),
    ]:
        assert cause in refusal(anthropic.BadRequestError, **change)


def test_a_template_saved_on_windows_renders_the_same(tooled, serve, tmp_path):
    path = tmp_path / "windows.jinja"
    path.write_text(HERMES.read_text() + " \n\n", encoding="utf-8-sig", newline="\r\n")
    body = {"messages": user("Hi"), "tools": openai_tools()}
    assert rendered(serve("--chat-template", path), **body) == rendered(tooled, **body)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "never reads `messages`"),
        (b"{{ messages }}\n{% if %}", "line 2"),
        ("{{ messages }}".encode("utf-16"), "UTF-8"),
        (b'{"chat_template": "{{ messages }}"}', "this is JSON"),
    ],
)
def test_a_bad_template_stops_the_start(tmp_path, content, cause):
    (tmp_path / "bad.jinja").write_bytes(content)
    result = run("serve", LLAMA, "--port", 0, "--chat-template", tmp_path / "bad.jinja")
    assert result.returncode == 1 and "bad.jinja" in result.stderr and cause in result.stderr
