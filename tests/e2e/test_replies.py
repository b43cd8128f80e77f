"""A reply that went wrong never looks like one that went right."""

import json
import re
from pathlib import Path

import pytest
from agents import MESSAGES, ScriptedServer, anthropic_tools, openai_tools
from harness import CHAT, COMPLETIONS, GREEDY, user


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    with ScriptedServer("hermes.jinja", tmp_path_factory.mktemp("caller")) as server:
        yield server


@pytest.fixture(scope="module")
def reasoner(tmp_path_factory):
    with ScriptedServer("thinking.jinja", tmp_path_factory.mktemp("reasoner")) as server:
        yield server


@pytest.fixture(scope="module")
def unheld(tmp_path_factory):
    """No mark begins Llama's calls, so one with the wrong second key is not held to its schema."""
    with ScriptedServer("llama3.jinja", tmp_path_factory.mktemp("unheld")) as server:
        yield server


def unheld_call(arguments):
    return f'{{"name": "weather", "arguments": {arguments}}}'


def call_with(arguments):
    return f'<tool_call>\n{{"name": "weather", "arguments": {arguments}}}\n</tool_call>'


def message(server, script, **extra):
    server.say(script)
    return server.post(MESSAGES, **{"messages": user("Go"), "max_tokens": 300} | extra)


def events(server, **body):
    status, text = server.send(MESSAGES, body | {"stream": True}).result()
    assert status == 200, text
    return [json.loads(data) for data in re.findall("^data: (.*)$", text, re.M)]


def streamed_call(server, script):
    """The arguments, text and reason that a stream adds up to."""
    server.say(script)
    chunks = server.stream(CHAT, messages=user("Go"), tools=openai_tools())
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    calls = [call for delta in deltas for call in delta.get("tool_calls", [])]
    return (
        "".join(call["function"]["arguments"] for call in calls),
        "".join(delta["content"] or "" for delta in deltas),
        chunks[-1]["choices"][0]["finish_reason"],
    )


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('{"hot": True}', {"hot": True}),
        ('{"city": "Paris",}', {"city": "Paris"}),
        ("{'city': 'Paris'}", {"city": "Paris"}),
        (r'{"path": "C:\dir"}', {"path": r"C:\dir"}),
        ('{"text": "one\ntwo", "city": "Paris"}', {"text": "one\ntwo", "city": "Paris"}),
    ],
)
def test_a_malformed_call_gets_the_arguments_that_were_meant(unheld, written, meant):
    reply = message(unheld, unheld_call(written), tools=anthropic_tools())
    assert [block["input"] for block in reply["content"]] == [meant]
    assert reply["stop_reason"] == "tool_use"
    arguments, text, reason = streamed_call(unheld, unheld_call(written))
    assert (json.loads(arguments), text, reason) == (meant, "", "tool_calls")


@pytest.mark.parametrize("script", [unheld_call('{"a": 1 + 2}'), unheld_call('{"a": "b')])
def test_a_call_that_cannot_be_mended_is_text_and_a_stream_says_it_is_unfinished(unheld, script):
    reply = message(unheld, script, tools=anthropic_tools())
    assert reply["content"] == [{"type": "text", "text": script}]
    assert reply["stop_reason"] == "end_turn"
    assert streamed_call(unheld, script)[1:] == (script, "length")
    unheld.say(script)
    *_, ending, _ = events(unheld, messages=user("Go"), tools=anthropic_tools(), max_tokens=300)
    assert ending["delta"]["stop_reason"] == "max_tokens"


def test_a_call_that_is_cut_short_is_not_there_to_be_run_with_no_input(caller):
    text = call_with('{"city": "Paris"}')
    script = [bytes([byte]) for byte in text.encode()]
    reply = message(caller, script, tools=anthropic_tools(), stop_sequences=["ris"])
    assert [block["type"] for block in reply["content"]] == ["text"]
    reply = message(caller, script, tools=anthropic_tools(), max_tokens=text.index("ris"))
    assert (reply["content"], reply["stop_reason"]) == ([], "max_tokens")


def test_a_stop_string_ends_the_answer_and_never_the_reasoning(reasoner):
    reasoner.say("<think>The Question: is easy.</think>Four. Question: 2")
    [choice] = reasoner.post(CHAT, messages=user("2 + 2?"), stop=["Question:"])["choices"]
    reply = choice["message"]
    assert (reply["reasoning_content"], reply["content"]) == ("The Question: is easy.", "Four. ")


@pytest.mark.parametrize(
    ("stop", "text"),
    [("<|im_start|>", "One.\n"), ("\n<|im_start|>user", "One."), ("start", "One.\nuser Two.")],
)
def test_a_stop_string_matches_a_control_token(caller, stop, text):
    caller.say("One.\n<|im_start|>user Two.")
    reply = caller.post(COMPLETIONS, prompt="Count", max_tokens=99, stop=[stop])
    assert reply["choices"][0]["text"] == text


def test_the_end_token_among_the_stop_strings_leaves_a_call_a_call(caller):
    script = call_with('{"city": "Paris"}')
    reply = message(caller, script, tools=anthropic_tools(), stop_sequences=["<|im_end|>"])
    assert reply["stop_reason"] == "tool_use"


def test_a_reply_that_fills_the_context_says_so(serve):
    server = serve("--max-model-len", 64)
    body = {"messages": user("Hi")} | GREEDY
    room = 64 - server.post(f"{MESSAGES}/count_tokens", **body)["input_tokens"]
    assert server.post(MESSAGES, **body, max_tokens=room)["stop_reason"] == "max_tokens"
    full = "model_context_window_exceeded"
    assert server.post(MESSAGES, **body, max_tokens=room + 1)["stop_reason"] == full
    assert events(server, **body, max_tokens=999)[-2]["delta"]["stop_reason"] == full


@pytest.fixture
def always_reasoning(serve, tmp_path):
    template = "{{ reasoning_effort }}{{ messages[0].content }}<think>"
    (tmp_path / "template.jinja").write_text(template)
    return serve("--chat-template", tmp_path / "template.jinja", "--response-cache", "1MiB")


def test_reasoning_ends_at_its_budget(always_reasoning):
    body = {"messages": user("Hi"), "max_tokens": 30, "logit_bias": {ord("A"): 100}} | GREEDY
    for budget in (5, 7):
        thinking = {"type": "enabled", "budget_tokens": budget}
        thought, answer = always_reasoning.post(MESSAGES, **body, thinking=thinking)["content"]
        assert (thought["thinking"], set(answer["text"])) == ("A" * budget, {"A"})
    as_json = {"response_format": {"type": "json_object"}, "thinking_token_budget": 3}
    reply = always_reasoning.post(CHAT, **body, **as_json)["choices"][0]["message"]
    assert reply["reasoning_content"] == "AAA" and reply["content"].startswith("{")
    assert len(always_reasoning.post(MESSAGES, **body)["content"]) == 1


@pytest.mark.parametrize(
    ("role", "begun", "reasons"),
    [
        ("assistant", "<think>\nLet me see", True),
        ("assistant", "<think>\nHm.\n</think>\n\nIt is", False),
        ("assistant", "The tag <think> is", False),
        ("user", "<think>", False),
    ],
)
def test_a_continued_message_may_be_in_its_reasoning(reasoner, role, begun, reasons):
    reasoner.say([b"x"] * 20)
    messages = [*user("Use <think>."), {"role": role, "content": begun}]
    body = {"continue_final_message": True, "thinking_token_budget": 3} | GREEDY
    reply = reasoner.post(CHAT, messages=messages, max_tokens=12, **body)["choices"][0]["message"]
    assert reply.get("reasoning_content") == ("xxx" if reasons else None)
    assert set(reply["content"]) == {"x"}


def test_an_effort_reaches_a_template_that_reads_it_and_is_a_hint_for_others(
    always_reasoning, server
):
    def count(at, **extra):
        return at.post(f"{MESSAGES}/count_tokens", messages=user("Hi"), **extra)["input_tokens"]

    sent_always = {
        "output_config": {"effort": "low"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    assert count(always_reasoning, **sent_always) > count(always_reasoning)
    server.post(MESSAGES, messages=user("Hi"), max_tokens=1, **sent_always)


def test_a_tools_examples_reach_the_prompt(caller):
    def count(**extra):
        body = {"messages": user("Go"), "tools": [anthropic_tools()[0] | extra]}
        return caller.post(f"{MESSAGES}/count_tokens", **body)["input_tokens"]

    assert count(input_examples=[{"city": "Paris"}]) > count()


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        (CHAT, "system", "Be brief."),
        (CHAT, "stop_sequences", ["a"]),
        (CHAT, "max_new_tokens", 5),
        (CHAT, "regex", "a+"),
        (COMPLETIONS, "messages", user("Hi")),
        (MESSAGES, "parallel_tool_calls", False),
        (MESSAGES, "reasoning_effort", "low"),
    ],
)
def test_a_field_of_another_api_that_would_change_the_answer_is_refused(server, path, field, value):
    body = {"max_tokens": 1} | (
        {"prompt": "Hi"} if path == COMPLETIONS else {"messages": user("Hi")}
    )
    server.post(path, **body)
    status, reply = server.send(path, body | {field: value}).result()
    assert status == 400 and f"'{field}' is not supported" in reply["error"]["message"]


def test_another_apis_switch_of_reasoning_is_refused_only_for_a_model_that_reasons(
    server, reasoner
):
    body = {"messages": user("Hi"), "max_tokens": 4, "thinking": {"type": "disabled"}}
    assert reasoner.refusal(CHAT, body)["param"] == "thinking"
    greedy = server.post(CHAT, **body, temperature=0)["choices"]
    assert server.post(CHAT, **body, do_sample=False)["choices"] == greedy


def any_of_patterns(count):
    return {"anyOf": [{"type": "string", "pattern": f"^.{{3}}#{i:03}$"} for i in range(count)]}


def held_to(schema, strict):
    return {"type": "json_schema", "json_schema": {"name": "s", "strict": strict, "schema": schema}}


def test_a_schema_that_is_too_large_is_refused_though_it_is_not_strict(server):
    def ask(count):
        schema = {"type": "array", "items": any_of_patterns(count), "maxItems": 1000}
        body = {"messages": user("Hi"), "max_tokens": 1, "response_format": held_to(schema, False)}
        return server.send(CHAT, body).result()

    assert ask(2)[1]["choices"][0]["message"]["content"].startswith("[")
    status, reply = ask(250)
    assert status == 400 and "too complex" in reply["error"]["message"]


@pytest.mark.threads
def test_a_slow_grammar_gives_the_same_replies_beside_a_stream_and_can_be_abandoned(serve):
    server = serve()
    body = {"messages": user("Hi"), "seed": 1, "n": 3}
    body["response_format"] = held_to(any_of_patterns(100), strict=True)
    alone = server.post(CHAT, **body)["choices"]
    assert all(re.fullmatch(r"...#0\d\d", json.loads(c["message"]["content"]), re.S) for c in alone)
    stream = server.send(COMPLETIONS, {"prompt": "a", "max_tokens": 4000, "stream": True} | GREEDY)
    abandoned = server.send(CHAT, body | {"stream": True})
    next(abandoned.chunks())
    abandoned.close()
    assert server.post(CHAT, **body)["choices"] == alone
    stream.close()
    server.wait_until_idle()
    server.stop()


def peak_bytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024


@pytest.mark.bulk
def test_a_whole_reply_takes_a_small_multiple_of_its_size_to_build(serve):
    server = serve()
    body = {"messages": user("Hi"), "max_tokens": 200, "n": 32, "ignore_eos": True}
    server.post(CHAT, **body)
    before = peak_bytes(server)
    reply = server.post(CHAT, **body, logprobs=True, top_logprobs=20)
    size = len(json.dumps(reply, separators=(",", ":")))
    assert size > 6 << 20 and peak_bytes(server) - before < 5 * size
