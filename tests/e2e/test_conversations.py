"""Nothing in an agent's history makes its conversation unusable."""

import json
import os
import re
from pathlib import Path

import pytest
from agent_logs import TOOL_TEMPLATE, log_of, write_log
from agents import MESSAGES, TEMPLATES, anthropic_tools, closed, openai_tools
from harness import BLOCK, CHAT, COMPLETIONS, LLAMA, Server, run, user

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF = {"type": "document", "source": IMAGE["source"] | {"media_type": "application/pdf"}}
IMAGE_URL = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
NOTE = "[The {} here was left out: this model can read only text.]"
CALL = {"id": "123456789", "type": "function", "function": {"name": "add", "arguments": "{}"}}
CALLING = {"role": "assistant", "tool_calls": [CALL]}


def text(words):
    return {"type": "text", "text": words}


def said(role, content):
    return {"role": role, "content": content}


def result(content):
    return said("tool", content) | {"tool_call_id": CALL["id"]}


def rendered(server, messages, **body):
    reply = server.post("/tokenize", messages=messages, return_token_strs=True, **body)
    return "".join(reply["token_strs"])


def used_tool(content, *beside):
    use = {"type": "tool_use", "id": CALL["id"], "name": "add", "input": {}}
    answer = {"type": "tool_result", "tool_use_id": CALL["id"], "content": content}
    return [said("assistant", [use]), *user([answer, *beside])]


def usage(server, messages, tools=None, **body):
    """The prompt's tokens, and those that hit."""
    body |= {"messages": messages, "tools": tools or anthropic_tools(), "max_tokens": 1}
    found = server.post(MESSAGES, **body)["usage"]
    hits = found["cache_read_input_tokens"]
    return found["input_tokens"] + hits, hits


def assert_same_prompt(server, salt, first, second, tools=None):
    """A question of a few blocks follows, so that all before it can hit."""
    after = [said("assistant", "So."), *user("And then? " * 4)]
    size, hits = usage(server, [*user("Hi"), *first, *after], tools, cache_salt=salt)
    assert hits == 0
    found = usage(server, [*user("Hi"), *second, *after], tools, cache_salt=salt)
    assert found == (size, (size - 1) // BLOCK * BLOCK)


@pytest.mark.parametrize(
    ("block", "read_as"),
    [
        (IMAGE, NOTE.format("image")),
        (PDF, NOTE.format("file")),
        ({"type": "document", "source": {"type": "text", "data": "Plain."}}, "Plain."),
        ({"type": "search_result", "title": "T", "source": "s", "content": [text("C")]}, "T\ns\nC"),
    ],
)
def test_a_block_of_anthropics_tool_result_is_read_as_text(tool_server, block, read_as):
    history = used_tool([text("Read:"), block], block)
    assert usage(tool_server, [*user("Hi"), *history])
    plain = used_tool(f"Read:\n{read_as}", text(read_as))
    assert_same_prompt(tool_server, read_as, history, plain)


def test_media_in_or_after_a_tool_message_becomes_a_note(tool_server):
    start, file = [*user("Hi"), CALLING], {"type": "file", "file": {"file_data": "AAAA"}}
    prompt = rendered(tool_server, [*start, result([text("Read:"), IMAGE_URL]), *user([file])])
    assert f"Read:\n{NOTE.format('image')}" in prompt and NOTE.format("file") in prompt
    tool_server.chat([*start, result([IMAGE_URL])], 1)


@pytest.mark.parametrize(("path", "image"), [(CHAT, IMAGE_URL), (MESSAGES, IMAGE)])
def test_a_users_image_is_refused_only_while_it_is_the_question(tool_server, path, image):
    status, reply = tool_server.send(path, {"messages": user([image]), "max_tokens": 1}).result()
    assert status == 400 and "messages[0].content[0].type" in reply["error"]["message"]
    tool_server.post(path, messages=[*user([image]), *user("Never mind.")], max_tokens=1)


def test_loading_a_deferred_tool_keeps_the_prefix(tool_server):
    late = {"name": "late", "description": "Comes late.", "input_schema": closed()}
    deferred = [late | {"defer_loading": True}, *anthropic_tools()]
    reference = {"type": "tool_reference", "tool_name": "late"}
    size, _ = usage(tool_server, user("Hi"), cache_salt="defer")
    loaded = [*user("Hi"), *used_tool([reference])]
    assert usage(tool_server, loaded, deferred, cache_salt="defer")[1] > size - BLOCK
    assert usage(tool_server, loaded, [late, *deferred[1:]], cache_salt="defer")[1] < size / 2

    function = {"name": "late", "description": "Comes late.", "parameters": closed()}
    definition = json.dumps({"type": "function", "function": function}, separators=(",", ":"))
    references = used_tool([reference, reference, reference | {"tool_name": "gone"}])
    plain = used_tool(
        f"You can now call this tool too: {definition}\nYou can call the tool late.\n"
        "The tool gone is not available."
    )
    assert_same_prompt(tool_server, "loaded", references, plain, deferred)

    force = {"tool_choice": {"type": "tool", "name": "late"}, "max_tokens": 99}
    reply = tool_server.post(MESSAGES, messages=loaded, tools=deferred, **force)
    assert reply["content"][-1]["name"] == "late"


def test_tools_that_are_all_deferred_are_listed(tool_server):
    deferred = [tool | {"defer_loading": True} for tool in anthropic_tools()]
    assert usage(tool_server, user("Hi"), deferred)[0] == usage(tool_server, user("Hi"))[0]


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_has_the_words_that_clients_look_for(server, path, stream):
    messages = user("\x01" * 9000)
    count = server.post("/tokenize", messages=messages)["count"]
    body = {"messages": messages, "max_tokens": 1, "stream": stream}
    status, reply = server.send(path, body).result()
    error = reply["error"]
    assert (status, error["type"]) == (400, "invalid_request_error")
    assert error["message"].startswith(f"prompt is too long: {count} tokens > 8191 maximum")
    assert "This model's maximum context length is 8192 tokens" in error["message"]
    assert path == MESSAGES or error["code"] == "context_length_exceeded"


def test_half_of_an_emoji_is_the_replacement_character(tool_server, tmp_path):
    tool_server.chat(user("passed \ud83c... (cut)"), 1)
    assert_same_prompt(tool_server, "emoji", used_tool("\ud83c"), used_tool("\ufffd"))

    def report(half):
        log = [*log_of("timestamp")[:4], {"messages": user(f"passed {half}... (cut)")}]
        path = write_log(tmp_path / "log.jsonl", log)
        done = run("lint", path, "--model", LLAMA, *TOOL_TEMPLATE, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    assert (found := report("\ud83c"))["findings"] and found == report("\ufffd")


def test_fields_that_ask_for_nothing_are_accepted(server):
    server.chat(user("Hi"), 1, reasoning_effort="none")
    assert server.chat(user("Hi"), 1, stream_options={"include_usage": True})["usage"]


def test_max_tokens_of_minus_one_is_the_rest_of_the_context(strict):
    assert strict.complete("Hi", -1)["usage"]["total_tokens"] == 320
    assert strict.chat(user("Hi"), -1)["usage"]["total_tokens"] == 320


@pytest.fixture(scope="module")
def strict():
    template = TEMPLATES / "alternating.jinja"
    with Server("--chat-template", template, "--max-model-len", 320) as server:
        yield server


SYSTEM, DEVELOPER, A, B = said("system", "S"), said("developer", "D"), *user("A"), *user("B")
REPLY = said("assistant", "R")
UNEVEN_CHATS = [
    ([A, B], "(user) A\n\nB"),
    ([SYSTEM, DEVELOPER, A], "(system) S\n\nD(user) A"),
    ([SYSTEM, A, DEVELOPER, B], "(system) S(user) A\n\nD\n\nB"),
    ([A, REPLY, REPLY, B], "(user) A(assistant) R\n\nR(user) B"),
    ([SYSTEM, REPLY, B], "(system) S(user) (assistant) R(user) B"),
    ([A, CALLING, result("T"), B], "(tool) T(assistant) (user) B"),
]


@pytest.mark.parametrize(("messages", "ending"), UNEVEN_CHATS)
def test_turns_are_joined_for_a_template_that_needs_it(strict, messages, ending):
    assert rendered(strict, messages).endswith(ending)


def test_a_template_with_no_system_role_gets_its_text_in_the_first_turn(strict):
    options = {"chat_template_kwargs": {"no_system": True}}
    prompt = rendered(strict, [SYSTEM, DEVELOPER, A, REPLY, B], **options)
    assert prompt == "(user) S\n\nD\n\nA(assistant) R(user) B"


def test_turns_stay_apart_for_a_template_that_takes_them(server):
    assert rendered(server, [A, B]).count("<|im_start|>user") == 2


@pytest.mark.bulk
@pytest.mark.parametrize("name", ["google-gemma-2-2b-it", "mistralai-Mistral-Nemo-Instruct-2407"])
def test_real_templates_take_uneven_turns(serve, name):
    if not (folder := os.environ.get("KVKEEP_TEST_TEMPLATES")):
        pytest.skip("KVKEEP_TEST_TEMPLATES is not set")
    server = serve("--chat-template", Path(folder).absolute() / f"{name}.jinja")
    assert "A\n\nB" in rendered(server, [A, B])
    assert "S\n\nD\n\nA" in rendered(server, [SYSTEM, DEVELOPER, A])
    for messages, _ in UNEVEN_CHATS[:-1]:
        server.chat(messages, 1)


def test_a_400_is_logged_with_its_route_and_field_but_no_text(strict):
    schema = {"type": "object", "properties": {"secret": {"type": "secret"}}}
    tools = {"tools": openai_tools({"f": schema}, strict=True), "tool_choice": "required"}
    for path, body in [
        (MESSAGES, {"messages": user([text("secret"), IMAGE]), "max_tokens": 1}),
        (CHAT, {"messages": user("secret " * 99)}),
        (CHAT, {"messages": user("secret"), **tools}),
        (CHAT, b"secret"),
        *[(COMPLETIONS, {"prompt": "secret", "stop": [""]})] * 30,
    ]:
        assert strict.send(path, body).result()[0] == 400
    lines = re.findall(r"POST .*", strict.log())
    assert lines[:5] == [
        'POST /v1/messages got 400: "messages[0].content[1].type" is not supported',
        'POST /v1/chat/completions got 400: "messages" is too long for the context',
        'POST /v1/chat/completions got 400: "tools[0].function.parameters" is not valid',
        "POST /v1/chat/completions got 400: the body is not valid",
        'POST /v1/completions got 400: "stop[0]" is not valid',
    ]
    assert len(lines) == 14 and "secret" not in strict.log()
