"""Tool calls and reasoning, through the official clients."""

import json
import os
from pathlib import Path

import pytest
from agents import (
    MESSAGES,
    TEMPLATES,
    ScriptedServer,
    agent_maker,
    anthropic_client,
    anthropic_tools,
    openai_tools,
)
from harness import BLOCK, CHAT, Server, cached, user, wait_for

WEATHER = ("weather", {"city": 'Zü"}<'})
ADD = ("add", {"z": 40, "a": 2})
SDKS = ["openai", "anthropic"]


def hermes(*calls):
    objects = (json.dumps({"name": n, "arguments": a}, ensure_ascii=False) for n, a in calls)
    return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in objects)


def llama3(*calls):
    return "; ".join(json.dumps({"name": n, "parameters": a}, ensure_ascii=False) for n, a in calls)


# What the model writes to call both tools, and the text that a client gets beside them.
PARALLEL = {
    hermes: ("So <\n" + hermes(WEATHER, ADD), "So <"),
    llama3: ("<|python_tag|>" + llama3(WEATHER, ADD), ""),
}


def splits(text):
    data = text.encode()
    return [[data[:place], data[place:]] for place in range(1, len(data))]


@pytest.fixture(scope="module", params=[hermes, llama3], ids=lambda form: form.__name__)
def scripted(request, tmp_path_factory):
    pieces = [piece for split in splits(PARALLEL[request.param][0]) for piece in split]
    folder = tmp_path_factory.mktemp("scripted")
    with ScriptedServer(f"{request.param.__name__}.jinja", folder, pieces) as server:
        server.form = request.param
        yield server


@pytest.mark.parametrize("sdk", SDKS)
@pytest.mark.bulk
def test_parallel_calls_survive_a_split_at_every_byte(scripted, sdk):
    script, text = PARALLEL[scripted.form]
    make_agent = agent_maker(sdk, scripted)
    for pieces in [*splits(script), [bytes([byte]) for byte in script.encode()]]:
        scripted.say(pieces)
        turn = make_agent(stream=True).step()
        assert (turn.text, turn.calls, turn.wants_results) == (text, [WEATHER, ADD], True), pieces


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("sdk", SDKS)
def test_a_tool_loop_completes_and_each_reply_that_is_sent_back_is_a_hit(scripted, sdk, stream):
    agent = agent_maker(sdk, scripted)(stream)
    agent.messages[0]["content"] += f" {sdk} {stream}"
    total = 0
    for calls in [[WEATHER], [ADD], [WEATHER, ADD]]:
        scripted.say(scripted.form(*calls))
        turn = agent.step()
        assert (turn.text, turn.calls, turn.wants_results) == ("", calls, True)
        assert turn.cached_tokens >= total - BLOCK
        total = turn.total_tokens
    scripted.say('{"answer": 42} <tool')
    turn = agent.step()
    assert (turn.text, turn.calls, turn.wants_results) == ('{"answer": 42} <tool', [], False)


def logged_ending(server, reply_id):
    def find():
        lines = map(json.loads, server.request_log.read_text().split("\n")[:-1])
        return [line for line in lines if reply_id.startswith(line["id"])]

    (line,) = wait_for(find)
    return line["finish_reason"], line["ends_in_tool_call"]


def test_the_request_log_tells_a_reply_that_ends_in_a_call_under_each_api(scripted):
    tools = [{"type": "function", **tool["function"]} for tool in openai_tools()]
    for route, body in [
        (CHAT, {"messages": user("Go"), "tools": openai_tools()}),
        (MESSAGES, {"messages": user("Go"), "tools": anthropic_tools(), "max_tokens": 200}),
        ("/v1/responses", {"input": "Go", "tools": tools}),
    ]:
        for script, is_call in [(scripted.form(ADD), True), ("It is 42.", False)]:
            scripted.say(script)
            reply = scripted.post(route, **body, temperature=0)
            assert logged_ending(scripted, reply["id"]) == ("stop", is_call), route


def test_a_call_counts_only_if_it_is_whole_when_the_reply_ends(scripted):
    call = scripted.form(ADD)
    for script, stop, is_call in [
        (call, [call + "!"], True),  # All of it is held back to the end, as it may be the stop.
        (call, ["40"], False),
        (scripted.form(ADD, WEATHER), ["weather"], False),
    ]:
        scripted.say([bytes([byte]) for byte in script.encode()])
        body = {"messages": user("Go"), "tools": openai_tools(), "stop": stop, "temperature": 0}
        reply = scripted.post(CHAT, **body)
        assert (reply["choices"][0]["finish_reason"] == "tool_calls") == is_call
        assert logged_ending(scripted, reply["id"]) == ("stop", is_call), script


def ask(server, script, **extra):
    server.say(script)
    body = {"messages": user("Go"), "tools": openai_tools(), "max_tokens": 200, "temperature": 0}
    return server.post(CHAT, **body | extra)["choices"][0]


def calls_of(choice):
    functions = [call["function"] for call in choice["message"].get("tool_calls", [])]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def test_deltas_carry_an_index_and_arguments_as_they_come(scripted):
    scripted.say(scripted.form(WEATHER, ADD))
    chunks = scripted.stream(CHAT, messages=user("Go"), tools=openai_tools())
    choices = [chunk["choices"][0] for chunk in chunks]
    deltas = [call for choice in choices for call in choice["delta"].get("tool_calls", [])]
    for index, (name, arguments) in enumerate([WEATHER, ADD]):
        first, *rest = [delta for delta in deltas if delta["index"] == index]
        assert (first["type"], first["function"]["name"]) == ("function", name)
        assert len(rest) > 5 and all(set(delta) == {"index", "function"} for delta in rest)
        pieces = [delta["function"]["arguments"] for delta in [first, *rest]]
        assert "".join(pieces) == json.dumps(arguments, ensure_ascii=False)
    assert choices[-1]["finish_reason"] == "tool_calls"


def test_the_choice_of_tools_is_enforced(scripted):
    both, add = scripted.form(WEATHER, ADD), scripted.form(ADD)
    assert calls_of(ask(scripted, both, parallel_tool_calls=False)) == [WEATHER]
    assert calls_of(ask(scripted, add, tool_choice="required")) == [ADD]
    assert calls_of(ask(scripted, add, tools=openai_tools(strict=True))) == [ADD]
    assert calls_of(ask(scripted, add, tool_choice="none", max_tokens=60)) == []
    assert ask(scripted, "Hi", tools=openai_tools(strict=True))["message"]["content"] == "Hi"
    only = {"mode": "auto", "tools": openai_tools()[1:]}
    allowed = {"type": "allowed_tools", "allowed_tools": only}
    assert calls_of(ask(scripted, add, tool_choice=allowed)) == [ADD]
    scripted.say(scripted.form(WEATHER))
    reply = scripted.post(
        CHAT, messages=user("Go"), tools=openai_tools(), tool_choice=allowed, max_tokens=40
    )
    assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "add"


def test_a_call_that_is_cut_short_says_so_and_can_be_sent_back(scripted):
    script = [bytes([byte]) for byte in scripted.form(ADD).encode()]
    choice = ask(scripted, script, max_tokens=scripted.form(ADD).index("40"))
    message = choice["message"]
    assert (choice["finish_reason"], message["content"]) == ("length", None)
    assert message["tool_calls"][0]["function"]["arguments"] == '{"z": '
    assert (
        ask(scripted, "Oh", messages=[*user("Go"), message, *user("?")])["finish_reason"] == "stop"
    )


def test_both_apis_render_a_chat_alike(scripted):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"z":1}'}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        *user("Go"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Error: no"},
        *user("Again"),
    ]
    prompt = scripted.post("/tokenize", messages=messages, tools=openai_tools())
    use = {"type": "tool_use", "id": "1", "name": "add", "input": {"z": 1}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "no", "is_error": True}
    body = {
        "model": "claude",
        "system": "Be brief.",
        "tools": anthropic_tools(),
        "messages": [
            *user("Go"),
            {"role": "assistant", "content": [use]},
            *user([result, {"type": "text", "text": "Again"}]),
        ],
    }
    assert anthropic_client(scripted).messages.count_tokens(**body).input_tokens == prompt["count"]
    ask(scripted, "Oh", messages=messages)
    scripted.say("Oh")
    assert scripted.post(MESSAGES, **body, max_tokens=9)["usage"]["input_tokens"] <= BLOCK


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    with ScriptedServer("thinking.jinja", tmp_path_factory.mktemp("thinker")) as server:
        yield server


THOUGHT = "let me think about this. " * 6


@pytest.mark.parametrize("send_back", [True, False])
def test_each_turn_of_a_thinking_model_hits_as_far_as_its_tokens_agree(thinker, send_back):
    messages, before = user(f"{send_back} " * 30), []
    for turn in range(3):
        script = f"<think>\n{THOUGHT}\n</think>\n\nAnswer {turn}."
        thinker.say(script)
        reply = thinker.post(CHAT, messages=messages)
        message = reply["choices"][0]["message"]
        assert (message["reasoning_content"], message["content"]) == (THOUGHT, f"Answer {turn}.")
        prompt = thinker.post("/tokenize", messages=messages)["tokens"]
        common = len(os.path.commonprefix([prompt, before]))
        assert cached(reply) >= common - BLOCK
        assert (common == len(before)) == (send_back or turn == 0)
        before = prompt + thinker.post("/tokenize", prompt=script)["tokens"]
        messages += [message if send_back else message | {"reasoning_content": None}, *user("On")]


def test_thinking_can_be_turned_off(thinker):
    def ending(**extra):
        reply = thinker.post("/tokenize", messages=user("Hi"), return_token_strs=True, **extra)
        return "".join(reply["token_strs"]).split("assistant\n")[-1]

    assert ending() == ending(reasoning_effort="high") == ""
    assert ending(chat_template_kwargs={"enable_thinking": False}) == "<think>\n\n</think>\n\n"
    assert ending(reasoning_effort="none") == "<think>\n\n</think>\n\n"


def test_anthropics_thinking_blocks_stream_and_are_a_hit_when_sent_back(thinker):
    api = anthropic_client(thinker).messages
    body = {"model": "claude", "max_tokens": 500, "thinking": {"type": "adaptive"}}
    thinker.say(f"<think>\n{THOUGHT}\n</think>\n\nYes.")
    with api.stream(messages=user("Is it?"), **body) as events:
        first = events.get_final_message()
    assert (first.content[0].thinking, first.content[1].text) == (THOUGHT, "Yes.")
    thinker.say("Very. END")
    history = [*user("Is it?"), {"role": "assistant", "content": first.content}, *user("Sure?")]
    second = api.create(messages=history, stop_sequences=[" END"], **body)
    assert second.usage.cache_read_input_tokens >= first.usage.output_tokens
    assert (second.content[0].text, second.stop_sequence) == ("Very.", " END")
    assert second.stop_reason == "stop_sequence"


@pytest.fixture(scope="module", params=["hermes", "llama3"])
def real_with_tools(request):
    model = os.environ.get("KVKEEP_TEST_MODEL_Q8_0")
    if not model:
        pytest.skip("KVKEEP_TEST_MODEL_Q8_0 is not set")
    flags = "--kv-cache-memory", "64MiB", "--chat-template", TEMPLATES / f"{request.param}.jinja"
    with Server(*flags, model=Path(model).absolute()) as server:
        yield server


@pytest.mark.parametrize("sdk", SDKS)
def test_a_real_model_completes_a_loop_of_forced_calls(real_with_tools, sdk):
    agent = agent_maker(sdk, real_with_tools)(stream=sdk == "anthropic")
    first, second = agent.step(force="weather"), agent.step(force="add")
    assert first.wants_results and second.wants_results
    [(name, arguments)] = first.calls
    assert (name, list(arguments)) == ("weather", ["city"]) and "Paris" in arguments["city"]
    [(name, arguments)] = second.calls
    assert (name, list(arguments)) == ("add", ["z", "a"]) and arguments["a"] in (1, 2)
    assert second.cached_tokens >= first.total_tokens - len(json.dumps(first.calls)) - BLOCK
