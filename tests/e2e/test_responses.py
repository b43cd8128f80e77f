"""OpenAI's Responses API, through its own package."""

import json

import openai
import pydantic
import pytest
from agent_logs import RULES, TOOL_TEMPLATE, clock, log_of, write_log
from agents import MESSAGES, SCHEMAS, TEMPLATES, ScriptedServer, anthropic_tools, openai_tools
from harness import BLOCK, CHAT, GENERATED, GREEDY, LLAMA, run, user, wait_for
from openai.types.responses import Response, ResponseStreamEvent
from valkey import Valkey

RESPONSES = "/v1/responses"
COUNT = "/v1/responses/input_tokens"
EXPLAIN = "/v1/cache/explain"
STORED_BYTES = "kvkeep_stored_responses_bytes"
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
# OpenAI sends these, though some versions of its package have no field for them.
UNTYPED_FIELDS = {"store", "cache_write_tokens", "name"}

FUNCTIONS = [{"type": "function", "name": n, "parameters": s} for n, s in SCHEMAS.items()]
LARK = 'start: "*** Begin" ("\\n+" /.*/)+'
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": LARK},
}
MATHS = {"type": "namespace", "name": "maths", "description": "Sums.", "tools": FUNCTIONS[1:]}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


def call(name, **arguments):
    text = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{text}\n</tool_call>"


def message(role, *texts):
    parts = [{"type": "input_text", "text": text} for text in texts]
    return {"type": "message", "role": role, "content": parts}


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """Its model reasons, and calls tools in Hermes's format."""
    folder = tmp_path_factory.mktemp("scripted")
    source, content = (TEMPLATES / "hermes.jinja").read_text(), "'\\n' + message.content }}"
    assert source.count(content) == 1
    thought = "'<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n'"
    with_thought = (
        f"'\\n' + ({thought} if message.reasoning_content else '') + message.content }}}}"
    )
    (folder / "template.jinja").write_text(source.replace(content, with_thought))
    with ScriptedServer(folder / "template.jinja", folder) as server:
        server.api = server.client().responses
        yield server


def unknown_fields(value):
    if isinstance(value, list):
        return set().union(*map(unknown_fields, value))
    if not isinstance(value, pydantic.BaseModel):
        return set()
    return set(value.model_extra or ()) | unknown_fields([each for _, each in value])


def raw_events(server, **body):
    status, text = server.send(RESPONSES, body | {"stream": True}).result()
    assert status == 200, text
    events = []
    for block in text.removesuffix("\n\n").split("\n\n"):
        if not block.startswith(":"):
            name, data = block.split("\n")
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def streamed(server, **body):
    """The last event's response. Each event must be valid, and the deltas must add up to it."""
    events = raw_events(server, **body)
    items = []
    for event in events:
        valid = EVENT.validate_json(json.dumps(event), strict=True)
        assert unknown_fields(valid) <= UNTYPED_FIELDS, event
        *_, subject, step = event["type"].split(".")
        if subject == "output_item" and step == "added":
            items.append(event["item"])
        if "output_index" not in event:
            continue
        assert event["output_index"] == len(items) - 1
        item = items[-1]
        assert event.get("item_id", item["id"]) == item["id"]
        if subject == "output_item":
            if step == "done" and "status" in item:
                item["status"] = event["item"]["status"]
            assert item == event["item"]
        elif subject == "content_part":
            item["content"] += [event["part"]] if step == "added" else []
            assert item["content"] == [event["part"]]
        else:
            key = subject.rpartition("_")[2]
            holder = item["content"][0] if key == "text" else item
            holder[key] += event.get("delta", "")
            assert step == "delta" or holder[key] == event[key]
    first, last = events[0], events[-1]
    assert (first["type"], first["response"]["id"]) == ("response.created", last["response"]["id"])
    assert last["type"] == f"response.{last['response']['status']}"
    assert items == last["response"]["output"]
    return last["response"]


def whole(server, **body):
    response = server.post(RESPONSES, **body)
    valid = Response.model_validate_json(json.dumps(response), strict=True)
    assert unknown_fields(valid) <= UNTYPED_FIELDS
    return response


def gist(response):
    """Each item's type, its tool or status, and its text."""
    return [
        (item["type"], item["status"], item["content"][0]["text"])
        if "content" in item
        else (item["type"], item["name"], item.get("arguments", item.get("input")))
        for item in response["output"]
    ]


def cached(response):
    return response["usage"]["input_tokens_details"]["cached_tokens"]


def count(server, **body):
    return server.post(COUNT, **body)["input_tokens"]


def outputs_for(response):
    calls = [item for item in response["output"] if "call_id" in item]
    return [{"type": f"{c['type']}_output", "call_id": c["call_id"], "output": "42"} for c in calls]


THOUGHT = "<think>\nHm, é.\n</think>"
DIFF = '*** Begin\n+"é"\\'
CALLS = call("weather", city="Zü"), call("maths__add", z=40, a=2), call("patch", input=DIFF)
EVERY_KIND = f"{THOUGHT}\n\nSo.\n" + "\n".join(CALLS)
EVERY_TOOL = [FUNCTIONS[0], MATHS, PATCH]


@pytest.mark.parametrize("ask", [whole, streamed])
def test_every_kind_of_item_is_valid_and_is_a_hit_when_it_is_sent_back(scripted, ask):
    history = user(f"Go, {ask.__name__}.")
    scripted.say(EVERY_KIND)
    first = ask(scripted, input=history, tools=EVERY_TOOL, metadata={"a": "b"}, temperature=0.5)
    assert gist(first) == [
        ("reasoning", "completed", "Hm, é."),
        ("message", "completed", "So."),
        ("function_call", "weather", '{"city": "Zü"}'),
        ("function_call", "add", '{"z": 40, "a": 2}'),
        ("custom_tool_call", "patch", DIFF),
    ]
    assert [item.get("namespace") for item in first["output"][2:]] == [None, "maths", None]
    assert len({item["call_id"] for item in first["output"][2:]}) == 3
    assert (first["status"], first["tools"]) == ("completed", EVERY_TOOL)
    assert (first["metadata"], first["temperature"]) == ({"a": "b"}, 0.5)
    usage = first["usage"]
    assert usage["input_tokens"] == count(scripted, input=history, tools=EVERY_TOOL)
    assert usage["output_tokens"] == scripted.post("/tokenize", prompt=EVERY_KIND)["count"] + 1
    inside, around = (scripted.post("/tokenize", prompt=t)["count"] for t in ("Hm, é.", THOUGHT))
    assert inside <= usage["output_tokens_details"]["reasoning_tokens"] <= around

    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    lengths = set()
    for earlier in [
        {"input": history + first["output"]},
        {"input": history + references},
        {"input": [], "previous_response_id": first["id"]},
    ]:
        scripted.say("Done.")
        body = earlier | {"input": earlier["input"] + outputs_for(first)}
        second = ask(scripted, **body, tools=EVERY_TOOL)
        assert gist(second) == [("message", "completed", "Done.")]
        assert cached(second) >= usage["total_tokens"] - BLOCK
        lengths.add(second["usage"]["input_tokens"])
    assert len(lengths) == 1


def test_the_packages_accumulator_gives_the_whole_response(scripted):
    scripted.say(EVERY_KIND)
    with scripted.api.stream(model="test", input="Go.", tools=EVERY_TOOL) as events:
        snapshots = {e.item_id: e.snapshot for e in events if hasattr(e, "snapshot")}
        response = events.get_final_response()
    assert list(snapshots.values()) == ["So.", '{"city": "Zü"}', '{"z": 40, "a": 2}']
    assert (response.output_text, len(response.output)) == ("So.", 5)
    stored = scripted.api.retrieve(response.id)
    assert [item.id for item in stored.output] == [item.id for item in response.output]
    assert stored.usage == response.usage


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_reply_that_is_cut_short_is_incomplete_and_has_no_half_of_a_custom_call(scripted, ask):
    def cut(reply, tokens_lost):
        limit = scripted.post("/tokenize", prompt=reply)["count"] - tokens_lost
        scripted.say(reply)
        response = ask(scripted, input="Go.", tools=EVERY_TOOL, max_output_tokens=limit)
        assert response["incomplete_details"] == {"reason": "max_output_tokens"}
        assert response["status"] == "incomplete"
        return [(item["type"], item.get("status")) for item in response["output"]]

    assert cut("One two three", 2) == [("message", "incomplete")]
    assert cut(CALLS[0], 6) == [("function_call", "incomplete")]
    assert cut(CALLS[2], 6) == []
    assert cut(CALLS[2], 0) == [("custom_tool_call", None)]


def test_a_custom_call_is_held_to_its_lark_grammar(scripted):
    for text, is_valid in [(DIFF, True), ("*** Begin\n-", False)]:
        scripted.say(call("patch", input=text))
        response = whole(scripted, input="Go.", tools=[PATCH], max_output_tokens=80)
        assert (("custom_tool_call", "patch", text) in gist(response)) == is_valid


def test_a_custom_calls_regex_may_ignore_case_but_cannot_escape_its_anchors(scripted):
    def tools(regex):
        return [PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": regex}}]

    for text, is_valid in [("B", True), ("aB", False)]:
        # A call that is put right takes more tokens.
        scripted.say(call("patch", input=text) + ("" if is_valid else "7" * 80))
        response = whole(scripted, input="Go.", tools=tools("(?i)a|b"), max_output_tokens=80)
        assert (("custom_tool_call", "patch", text) in gist(response)) == is_valid
    error = scripted.refusal(RESPONSES, {"input": "Go.", "tools": tools("a)|(?:b")})
    assert error["param"] == "tools[0].format.definition"


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_reply_of_nothing_is_an_empty_message(scripted, ask):
    scripted.say([])
    assert gist(ask(scripted, input="Hush.")) == [("message", "completed", "")]


def test_a_failure_of_the_model_ends_a_stream_with_valid_events(scripted):
    scripted.process.stdin.write(b"\n")
    scripted.process.stdin.flush()
    events = raw_events(scripted, input="Fail.")
    for event in events:
        EVENT.validate_json(json.dumps(event), strict=True)
    assert [event["type"] for event in events[-2:]] == ["response.failed", "error"]
    assert events[-2]["response"]["error"]["code"] == "server_error"
    assert scripted.get(f"{RESPONSES}/{events[0]['response']['id']}")[0] == 404


def test_the_same_chat_gives_the_same_prompt_through_all_three_apis(scripted):
    arguments = {"z": 40, "a": 2}
    function = {"name": "add", "arguments": json.dumps(arguments)}
    as_chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Add\nthese."},
        {
            "role": "assistant",
            "reasoning_content": "Hm.",
            "content": "So.",
            "tool_calls": [{"id": "c", "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": "c", "content": "42"},
    ]
    blocks = [
        {"type": "thinking", "thinking": "Hm."},
        {"type": "text", "text": "So."},
        {"type": "tool_use", "id": "c", "name": "add", "input": arguments},
    ]
    as_messages = [
        *user("Add\nthese."),
        {"role": "assistant", "content": blocks},
        *user([{"type": "tool_result", "tool_use_id": "c", "content": "42"}]),
    ]
    as_items = [
        message("user", "Add", "these."),
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"role": "assistant", "content": "So."},
        {"type": "function_call", "call_id": "c"} | function,
        {"type": "function_call_output", "call_id": "c", "output": "42"},
    ]
    own = {"instructions": "Be brief.", "input": as_items, "tools": FUNCTIONS}
    others = {
        CHAT: {"messages": as_chat, "tools": openai_tools()},
        MESSAGES: {"system": "Be brief.", "messages": as_messages, "tools": anthropic_tools()},
    }
    scripted.say("Ok.")
    length = whole(scripted, **own)["usage"]["input_tokens"]
    for route, body in others.items():
        scripted.say("Ok.")
        usage = scripted.post(route, **body, max_tokens=9)["usage"]
        hit = (
            usage.get("cache_read_input_tokens") or usage["prompt_tokens_details"]["cached_tokens"]
        )
        assert hit >= length - BLOCK
        assert usage.get("prompt_tokens", usage.get("input_tokens", 0) + hit) == length

    # This compares every token, and not only whole blocks.
    def divergence(previous):
        misses = scripted.post(EXPLAIN, **own, previous=previous, cache_salt="new")["misses"]
        return [miss["diverged_at"]["field"] for miss in misses if miss.get("diverged_at")]

    assert [divergence(body) for body in others.values()] == [[], []]
    as_chat[-1]["content"] = "43"
    assert divergence(others[CHAT]) == ["input[4].output"]


CODEX = {
    "model": "test",
    "instructions": "You are a coding agent.",
    "tools": [FUNCTIONS[0] | {"strict": False}, PATCH, MATHS, {"type": "web_search"}],
    "tool_choice": "auto",
    "parallel_tool_calls": False,
    "reasoning": {"effort": "xhigh", "summary": "auto"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "thread",
    "text": {"verbosity": "low"},
    "client_metadata": {"installation": "x"},
}
CODEX_INPUT = [
    message("developer", "Permissions.", "Skills."),
    message("user", "The environment."),
    message("user", "The task."),
]


def test_what_codex_sends_works_and_its_hosted_tool_is_left_out(scripted):
    scripted.say(CALLS[2])
    response = streamed(scripted, **CODEX, input=CODEX_INPUT)
    assert gist(response) == [("custom_tool_call", "patch", DIFF)]
    assert response["tools"] == CODEX["tools"][:-1]
    assert (response["store"], response["prompt_cache_key"]) == (False, "thread")
    without = CODEX | {"tools": response["tools"], "input": CODEX_INPUT}
    assert count(scripted, **without) == response["usage"]["input_tokens"]
    assert scripted.get(f"{RESPONSES}/{response['id']}")[0] == 404

    # It asks for a summary with no tools, after it has dropped the oldest items.
    scripted.say("A summary.")
    items = [*response["output"], *outputs_for(response), message("user", "Sum up.")]
    summary = streamed(scripted, **CODEX | {"tools": []}, input=items)
    assert gist(summary) == [("message", "completed", "A summary.")]


def test_an_overflow_is_the_event_on_which_codex_compacts(tool_server):
    body = {"input": "a " * 20_000}
    error = tool_server.refusal(RESPONSES, body)
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    failed = raw_events(tool_server, **body)[-2]
    assert (failed["type"], failed["response"]["status"]) == ("response.failed", "failed")
    assert failed["response"]["error"] == {key: error[key] for key in ("code", "message")}
    with pytest.raises(openai.APIError) as raised:
        list(tool_server.client().responses.create(model="test", stream=True, **body))
    assert raised.value.code == "context_length_exceeded"


def test_a_stream_with_no_limit_that_fills_the_context_overflows_too(serve):
    server = serve("--max-model-len", 64)
    body = GREEDY | {"input": "Hi"}
    events = raw_events(server, **body)
    assert events[-2]["response"]["error"]["code"] == "context_length_exceeded"
    assert "response.output_item.done" not in {event["type"] for event in events}
    assert streamed(server, **body, max_output_tokens=99)["status"] == "incomplete"
    assert whole(server, **body)["usage"]["total_tokens"] == 64


def test_what_the_model_cannot_see_becomes_a_note_unless_it_is_the_question(tool_server):
    def with_output(output):
        asked = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
        return [*user("Look."), asked, asked | {"type": "function_call_output", "output": output}]

    def prompt_after(items, other):
        body = {"input": items, "previous": {"input": other}, "cache_salt": "new"}
        return tool_server.post(EXPLAIN, **body)["misses"][-1]["diverged_at"]["text"]

    assert "image" in prompt_after(with_output([IMAGE]), with_output("x"))
    assert "file" in prompt_after(with_output([{"type": "input_file"}]), with_output("x"))
    error = tool_server.refusal(RESPONSES, {"input": user([IMAGE])})
    assert (error["param"], error["code"]) == ("input[0].content[0].type", "unsupported_parameter")
    assert "image" in prompt_after(user([IMAGE]) + user("Then?"), user("x") + user("Then?"))


def test_formats_and_choices_of_tools_hold_a_random_model(tool_server):
    class Answer(pydantic.BaseModel):
        sure: bool

    api = tool_server.client().responses
    ask = {"model": "test", "input": "Well?", "temperature": 0, "max_output_tokens": 200}
    assert isinstance(api.parse(**ask, text_format=Answer).output_parsed, Answer)

    digits = {"type": "grammar", "syntax": "regex", "definition": "[0-9]{3}|[0-9]{5}"}
    ask["tools"] = [*FUNCTIONS, {"type": "custom", "name": "dial", "format": digits}]
    (item,) = api.create(**ask, tool_choice={"type": "custom", "name": "dial"}).output
    assert item.input.isdigit() and len(item.input) in (3, 5)
    add = {"type": "function", "name": "add"}
    for choice in add, {"type": "allowed_tools", "mode": "required", "tools": [add]}:
        (item,) = api.create(**ask, tool_choice=choice, parallel_tool_calls=False).output
        assert (item.name, list(json.loads(item.arguments))) == ("add", ["z", "a"])


@pytest.mark.parametrize(
    ("changes", "param", "code"),
    [
        ({"input": None}, "input", None),
        ({"input": []}, "input", None),
        ({"input": 1}, "input", None),
        ({"input": [None]}, "input[0]", None),
        ({"input": [{"role": "tool", "content": "a"}]}, "input[0].role", None),
        ({"input": [{"type": "function_call"}]}, "input[0].call_id", None),
        ({"input": [{"id": "msg_1_0"}]}, "input[0].id", None),
        ({"input": [{"id": "x"}]}, "input[0].id", None),
        ({"input": [{"type": "compaction"}]}, "input[0].type", "unsupported_parameter"),
        ({"instructions": []}, "instructions", None),
        ({"max_output_tokens": 0}, "max_output_tokens", None),
        ({"metadata": {"a": 1}}, "metadata.a", None),
        ({"previous_response_id": "x"}, "previous_response_id", "previous_response_not_found"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", None),
        ({"tools": FUNCTIONS * 2}, "tools[2].name", None),
        ({"tools": [{"type": "file_search"}]}, "tools[0].type", "unsupported_parameter"),
        (
            {"tools": [MATHS | {"tools": [MATHS]}]},
            "tools[0].tools[0].type",
            "unsupported_parameter",
        ),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type", "unsupported_parameter"),
        ({"tool_choice": {"type": "function", "name": "x"}}, "tool_choice.name", None),
        ({"include": ["message.output_text.logprobs"]}, "include[0]", "unsupported_parameter"),
        (
            {"prompt_cache_options": {"prewarm": True}},
            "prompt_cache_options.prewarm",
            "unsupported_parameter",
        ),
        *[
            ({name: value}, name, "unsupported_parameter")
            for name, value in {
                "background": True,
                "conversation": "c",
                "moderation": {},
                "prompt": {"id": "p"},
                "truncation": "auto",
                "top_logprobs": 1,
                "n": 2,
                "system": "a",
                "response_format": {"type": "json_object"},
            }.items()
        ],
    ],
)
def test_what_is_bad_or_not_honoured_gets_an_error(tool_server, changes, param, code):
    error = tool_server.refusal(RESPONSES, {"input": "Hi", "max_output_tokens": 1} | changes)
    assert (error["param"], error["code"]) == (param, code)


@pytest.mark.parametrize("route", [CHAT, "/tokenize", EXPLAIN])
def test_other_routes_refuse_this_apis_fields(tool_server, route):
    for name in "instructions", "max_output_tokens", "previous_response_id", "text":
        assert tool_server.refusal(route, {"messages": user("Hi"), name: "1"})["param"] == name


def respond(server, text="Hi", **extra):
    return whole(server, input=text, max_output_tokens=2, **GREEDY | extra)


def is_stored(server, response):
    status, found = server.get(f"{RESPONSES}/{response['id']}")
    assert status == 404 or found == response
    return status == 200


def test_a_chain_is_listed_in_pages_and_does_not_carry_instructions(tool_server):
    first = respond(tool_server, "One", instructions="Forget this.")
    second = respond(tool_server, "Two", previous_response_id=first["id"])
    spelt_out = user("One") + first["output"] + user("Two")
    assert second["usage"]["input_tokens"] == count(tool_server, input=spelt_out)
    api = tool_server.client().responses
    items = list(api.input_items.list(second["id"], limit=2, order="asc"))
    assert [item.content[0].text for item in items] == ["One", gist(first)[0][2], "Two"]
    assert list(api.input_items.list(second["id"])) == items[::-1]
    for query in "limit=0", "limit=1x", "order=up", "after=x", "stream=true":
        assert tool_server.get(f"{RESPONSES}/{second['id']}/input_items?{query}")[0] == 400

    api.delete(first["id"])
    assert (is_stored(tool_server, first), is_stored(tool_server, second)) == (False, True)
    error = tool_server.refusal(RESPONSES, {"previous_response_id": second["id"]})
    assert error["code"] == "previous_response_not_found" and first["id"] in error["message"]


def test_stored_responses_are_the_tenants_own_and_go_with_erasure_and_reset(serve, two_tenants):
    server = serve(*two_tenants, "--api-key", "admin", "--stored-responses", "48KiB")
    a, b = server.as_caller("a"), server.as_caller("b")
    of_a, of_b = respond(a), respond(b)
    assert not is_stored(b, of_a)
    assert b.call("DELETE", f"{RESPONSES}/{of_a['id']}").result()[0] == 404
    reference = [{"id": of_a["output"][0]["id"]}]
    for body in {"previous_response_id": of_a["id"]}, {"input": reference}:
        for route in COUNT, EXPLAIN, "/v1/cache/warm":
            a.post(route, **body)
            b.refusal(route, body)

    # One tenant fills its part, and loses only its own.
    flood = [respond(b) for _ in range(16)]
    assert [is_stored(b, of_b), is_stored(b, flood[-1]), is_stored(a, of_a)] == [False, True, True]
    assert 16 << 10 >= server.metrics()[STORED_BYTES] - 2000 > 12 << 10

    b.erase()
    assert [is_stored(b, flood[-1]), is_stored(a, of_a)] == [False, True]
    assert is_stored(b, respond(b))
    server.as_caller("admin").post("/reset_prefix_cache")
    assert server.metrics()[STORED_BYTES] == 0 and not is_stored(a, of_a)


def test_each_turn_of_a_chain_takes_the_same_memory(tool_server):
    previous, sizes = None, [tool_server.metrics()[STORED_BYTES]]
    for _ in range(6):
        previous = respond(tool_server, "x" * 200, previous_response_id=previous)["id"]
        sizes.append(tool_server.metrics()[STORED_BYTES])
    assert sizes[6] - sizes[5] == pytest.approx(sizes[2] - sizes[1], abs=50)


def test_they_go_with_the_ttl_and_can_be_turned_off(serve):
    server = serve("--cache-ttl", "1s")
    response = respond(server)
    assert response["store"]
    server.wait_for_metrics(lambda found: found[STORED_BYTES] == 0)
    assert not is_stored(server, response)
    server = serve("--stored-responses", 0)
    response = respond(server)
    assert not response["store"] and not is_stored(server, response)


def test_with_prefix_caching_off_they_are_stored_only_if_a_flag_asks(cold, serve):
    assert not is_stored(cold, respond(cold))
    server = serve("--no-enable-prefix-caching", "--stored-responses", "1MiB")
    assert is_stored(server, respond(server))


def test_what_a_response_repeats_has_a_limit(cold):
    def text(size):
        return {"format": {"type": "text", "unknown": "x" * size}}

    body = {"input": "Hi", "max_output_tokens": 1}
    assert cold.post(RESPONSES, **body, text=text(1 << 19))["text"] == text(1 << 19)
    assert "1 MiB" in cold.refusal(RESPONSES, body | {"text": text(1 << 20)})["message"]


def test_they_go_with_another_servers_erasure(serve, two_tenants, key_file, tmp_path):
    with Valkey() as valkey:
        flags = *two_tenants, "--remote-cache", valkey.url, "--cache-key-file", key_file
        first, second = (serve(*flags, "--cache-timeout", "1m", home=tmp_path / n) for n in "12")
        respond(first.as_caller("a"))
        a, b = second.as_caller("a"), second.as_caller("b")
        of_a, of_b = respond(a), respond(b)
        assert is_stored(a, of_a)
        assert first.as_caller("a").erase()[0] == 200
        assert (is_stored(a, of_a), is_stored(b, of_b)) == (False, True)
        assert is_stored(a, respond(a))
        for name in "ab":
            first.as_caller(name).erase()
        second.wait_for_metrics(lambda found: found[STORED_BYTES] == 0)


def test_the_response_cache_and_the_request_log_apply(serve, tmp_path):
    log = tmp_path / "requests.jsonl"
    server = serve("--response-cache", "1MiB", "--request-log", log)
    first = respond(server, "SECRET")
    second = streamed(server, input="SECRET", max_output_tokens=2, **GREEDY)
    assert gist(first) == gist(second) and first["id"] != second["id"]
    assert (cached(first), cached(second)) == (0, first["usage"]["input_tokens"])
    assert is_stored(server, second) and server.metrics()[GENERATED] == 2
    lines = wait_for(lambda: len(found := log.read_text().splitlines()) == 2 and found)
    records = [(line["id"], line["route"]) for line in map(json.loads, lines)]
    assert records == [(first["id"][:13], RESPONSES), (second["id"][:13], RESPONSES)]
    assert first["id"] not in log.read_text()
    assert "SECRET" not in log.read_text()


def test_warm_and_explain_read_its_bodies(tool_server):
    first, second = ({"instructions": f"{RULES} {clock(n)}", "input": "Hi"} for n in (1, 2))
    length = tool_server.post("/v1/cache/warm", **first)["prompt_tokens"]
    assert cached(whole(tool_server, **first, max_output_tokens=1)) >= length - BLOCK
    (miss,) = tool_server.post(EXPLAIN, **second, previous=first)["misses"]
    assert miss["diverged_at"]["field"] == "instructions"


@pytest.mark.parametrize(
    ("fault", "field"),
    [
        ("timestamp", "instructions"),
        ("retrieved_text", "input[0].content"),
        ("tool_order", "tools[0]"),
        ("rewritten_history", "input[0]"),
    ],
)
def test_lint_finds_the_same_faults_as_in_chats(tmp_path, fault, field):
    def as_response(chat):
        system, *turns = chat["messages"]
        tools = [{"type": "function"} | tool["function"] for tool in chat.get("tools", [])]
        return {"instructions": system["content"], "input": turns, "tools": tools}

    path = write_log(tmp_path / "log.jsonl", list(map(as_response, log_of(fault))))
    report = json.loads(run("lint", path, "--model", LLAMA, *TOOL_TEMPLATE, "--json").stdout)
    assert [(found["kind"], found["field"]) for found in report["findings"]] == [(fault, field)]
