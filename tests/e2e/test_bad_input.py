"""Every bad request gets a refusal that names its cause, and the server goes on."""

import copy
import random

import pytest
from agents import MESSAGES as ANTHROPIC
from agents import TEMPLATES, anthropic_tools, closed, openai_tools
from harness import CHAT, COMPLETIONS, COMPUTED, HELD, user

MESSAGES = user("Hello")
BASE = {
    COMPLETIONS: {"prompt": "Hello", "max_tokens": 1},
    CHAT: {"messages": MESSAGES, "max_tokens": 1},
}


@pytest.mark.parametrize(
    ("path", "change", "param"),
    [
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"prompt": ""}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": [1, 10**6]}, "prompt[1]"),
        (COMPLETIONS, {"prompt": [[1], [2, -1]]}, "prompt[1][1]"),
        (COMPLETIONS, {"prompt": ["a"] * 257}, "prompt"),
        (COMPLETIONS, {"max_tokens": 0}, "max_tokens"),
        (COMPLETIONS, {"logprobs": 21}, "logprobs"),
        (COMPLETIONS, {"temperature": -0.1}, "temperature"),
        (COMPLETIONS, {"stop": ["a", ""]}, "stop[1]"),
        (COMPLETIONS, {"stop": ["a"] * 65}, "stop"),
        (COMPLETIONS, {"stop": "a" * 1025}, "stop"),
        (COMPLETIONS, {"cache_salt": ""}, "cache_salt"),
        (COMPLETIONS, {"max_tokens": -2}, "max_tokens"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "robot", "content": ""}]}, "messages[0].role"),
        (CHAT, {"messages": [*MESSAGES, {"role": "user"}]}, "messages[1].content"),
        (CHAT, {"messages": user([{"type": "image_url"}])}, "messages[0].content[0].type"),
        (
            CHAT,
            {"messages": [{"role": "assistant", "tool_calls": [{}]}]},
            "messages[0].tool_calls[0].function",
        ),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"max_completion_tokens": "9"}, "max_completion_tokens"),
    ],
)
def test_a_bad_field_is_named(server, path, change, param):
    error = server.refusal(path, BASE[path] | change)
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert f"'{param}'" in error["message"]


# A value that would change the answer, and one that would not.
UNSUPPORTED = {
    "best_of": (2, 1.0),
    "suffix": ("end", ""),
    "tool_choice": ("required", "none"),
    "guided_regex": ("a+", None),
    "mirostat": (2, 0),
    "repeat_penalty": (1.1, 1.0),
}


@pytest.mark.parametrize("path", BASE)
def test_a_parameter_that_is_not_honoured_is_refused_unless_neutral(server, path):
    for name, (active, _) in UNSUPPORTED.items():
        error = server.refusal(path, BASE[path] | {name: active})
        assert (error["param"], error["code"]) == (name, "unsupported_parameter")
    neutral = {name: value for name, (_, value) in UNSUPPORTED.items()}
    server.post(path, **BASE[path], **neutral, user="u", store=True, metadata={"a": "b"})


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "not valid JSON"),
        (b'{"prompt": "\xff"}', 400, "not valid JSON"),
        (b'{"temperature": NaN}', 400, "not valid JSON"),
        (b"null", 400, "must be a JSON object"),
        (b"[]", 400, "must be a JSON object"),
        (b"[" * 1_000_000, 400, "64 levels"),
        (b" " * ((16 << 20) + 1), 413, "16777216 bytes"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_body_is_refused_with_its_cause(server, body, status, cause):
    assert cause in server.refusal(COMPLETIONS, body, status)["message"]


def test_only_a_chat_takes_tools(server):
    body = BASE[COMPLETIONS] | {"tools": openai_tools()}
    assert server.refusal(COMPLETIONS, body)["code"] == "unsupported_parameter"


@pytest.mark.bulk
def test_a_body_with_very_many_keys_is_read(server):
    server.post(COMPLETIONS, **BASE[COMPLETIONS], metadata=dict.fromkeys(range(300_000), 0))


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        (COMPLETIONS, "prompt", [1] * 1_000_000),
        (COMPLETIONS, "prompt", "word " * 3_000_000),
        (COMPLETIONS, "prompt", "a" * 1_000_000),
        (COMPLETIONS, "prompt", ["fits", "word " * 9000]),
        (CHAT, "messages", user("word " * 9000)),
        (CHAT, "messages", user("word " * 3_000_000)),
    ],
    ids=["ids", "text", "one word", "batch", "chat", "huge chat"],
)
@pytest.mark.bulk
def test_a_huge_prompt_is_refused_for_its_length(server, path, field, value):
    computed = server.wait_until_idle()[COMPUTED]
    error = server.refusal(path, {field: value})
    assert (error["code"], error["param"]) == ("context_length_exceeded", field)
    assert "maximum context length is 8192" in error["message"]
    assert server.metrics()[COMPUTED] == computed


@pytest.mark.bulk
def test_a_turn_of_very_many_blocks_is_read(server):
    """To copy the text so far for each block would outlast the client's patience."""
    blocks = [{"type": "text", "text": text} for text in ["word " * 3_200_000] + ["a"] * 16_383]
    status, reply = server.send(ANTHROPIC, {"messages": user(blocks), "max_tokens": 1}).result()
    assert status == 400
    assert "maximum context length is 8192" in reply["error"]["message"]


def test_a_model_without_a_template_refuses_chat(serve, endless_model):
    assert "no chat template" in serve(model=endless_model).refusal(CHAT, BASE[CHAT])["message"]


COMMON = {
    "model": "test", "temperature": 1, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1, "n": 1,
    "priority": 0, "service_tier": "auto", "use_beam_search": False, "length_penalty": 1,
    "presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 1.1, "stop": ["a", "b"],
    "max_tokens": 2, "max_completion_tokens": 2, "ignore_eos": False, "skip_special_tokens": True,
    "add_special_tokens": True, "cache_salt": "s", "stream": True,
    "stream_options": {"include_usage": True}, "response_format": {"type": "text"},
}  # fmt: skip
PARTS = [{"role": "user", "name": "n", "content": [{"type": "text", "text": "SECRET"}]}]
FULL_BODIES = [
    (COMPLETIONS, COMMON | {"prompt": ["SECRET", [1, 2]], "logprobs": 2}),
    (CHAT, COMMON | {"messages": PARTS, "logprobs": True, "top_logprobs": 2}),
    ("/tokenize", {"prompt": "SECRET", "return_token_strs": True, "add_special_tokens": True}),
    ("/tokenize", {"messages": PARTS, "add_generation_prompt": True}),
]
ODD_VALUES = [
    None, True, 0, -1, 0.01, 2, 100, 2**31, -(2**63), 2**63, 2**64, 1e308, -1e308, 5e-324,
    "", "SECRET\0", "{{ 1/0 }}", "\U0010ffff", "x" * 5000, [], [None], [[]], [{}], {}, {"type": 1},
]  # fmt: skip


def places(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


def replaced(body, place, value):
    body = parent = copy.deepcopy(body)
    for key in place[:-1]:
        parent = parent[key]
    parent[place[-1]] = value
    return body


def test_no_value_in_any_field_fails_the_server_or_reaches_its_log(serve):
    server = serve("--max-model-len", 64)
    choose = random.Random(1).choice
    statuses = set()
    for path, valid in FULL_BODIES:
        bodies = [replaced(valid, place, odd) for place in places(valid) for odd in ODD_VALUES]
        for _ in range(200):
            body = choose(bodies)
            bodies.append(replaced(body, choose(list(places(body))), choose(ODD_VALUES)))
        for body in bodies:
            status, reply = server.send(path, body).result()
            statuses.add(status)
            if status == 200:
                assert 'data: {"error"' not in reply, body
            else:
                assert reply["error"]["param"], (body, reply)
    assert statuses == {200, 400, 404}
    assert server.wait_until_idle()[HELD] == 0
    assert "SECRET" not in server.log()


SCHEMA = closed(a={"anyOf": [{"$ref": "#"}, {"enum": [1]}]}, b={"pattern": "a+", "maxLength": 3})
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": "{}"}}
MARK = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
AGENT_BODIES = {
    CHAT: {
        "messages": [
            {"role": "assistant", "content": None, "reasoning": "r", "tool_calls": [CALL, CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "SECRET"},
        ],
        "tools": openai_tools(strict=True), "parallel_tool_calls": False,
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"tools": [CALL]}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "chat_template_kwargs": {"a": 1}, "logit_bias": {"1": 1},
    },
    ANTHROPIC: MARK | {
        "system": [{"type": "text", "text": "SECRET"} | MARK],
        "messages": [
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "r"},
                {"type": "tool_use", "id": "1", "name": "add", "input": {}},
            ]},
            *user([{"type": "tool_result", "tool_use_id": "1", "content": "SECRET"}]),
        ],
        "tools": anthropic_tools(), "tool_choice": {"type": "tool", "name": "add"},
        "output_config": {"format": {"schema": SCHEMA}}, "thinking": {"type": "enabled"},
    },
}  # fmt: skip


def test_no_value_in_an_agents_request_fails_the_server_or_reaches_its_log(serve):
    server = serve("--chat-template", TEMPLATES / "llama3.jinja")
    sample = random.Random(1).sample
    for path, valid in AGENT_BODIES.items():
        server.post(path, **valid, max_tokens=2)
        for place in places(valid):
            for odd in sample(ODD_VALUES, 2):
                status, reply = server.send(
                    path, replaced(valid, place, odd) | {"max_tokens": 2}
                ).result()
                assert status in (200, 400), (place, odd, reply)
    assert "SECRET" not in server.log()
