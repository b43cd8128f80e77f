"""Speculative decoding changes no reply."""

import pytest
from agent_logs import TOOL_TEMPLATE
from harness import CHAT, COMPLETIONS, GENERATED, Server, together, tokens, user

DRAFTS, DRAFTED, ACCEPTED = (
    f"vllm:spec_decode_num_{name}_total" for name in ("drafts", "draft_tokens", "accepted_tokens")
)
# The generated model repeats itself only if it has few tokens to choose from.
REPETITIVE = {"logit_bias": {"300": 100, "301": 97}, "max_tokens": 40, "ignore_eos": True}
TEXT = {"type": "string", "minLength": 30, "maxLength": 40}
NOTE = {"type": "object", "properties": {"text": TEXT}, "required": ["text"]}
CHATTY = {"messages": user("Hi"), "logprobs": True, "top_logprobs": 2, "seed": 3}
CHATTY |= {"logit_bias": REPETITIVE["logit_bias"], "max_tokens": 120}
BODIES = {
    "greedy": {"prompt": tokens(1, 20), "temperature": 0, "logprobs": 3} | REPETITIVE,
    "sampled": {"prompt": tokens(2, 20), "seed": 1, "n": 3, "logprobs": 3} | REPETITIVE,
    "penalised": {"prompt": tokens(3, 20), "seed": 2, "frequency_penalty": 0.1} | REPETITIVE,
    "schema": CHATTY
    | {"response_format": {"type": "json_schema", "json_schema": {"name": "t", "schema": NOTE}}},
    "tool": CHATTY
    | {"tools": [{"type": "function", "function": {"name": "fill", "parameters": NOTE}}]}
    | {"tool_choice": "required"},
}


@pytest.fixture(scope="module")
def undrafted():
    with Server("--spec-tokens", 0, *TOOL_TEMPLATE) as server:
        yield server


def answer(server, body):
    reply = server.post(COMPLETIONS if "prompt" in body else CHAT, **body)
    for choice in reply["choices"]:
        for call in choice.get("message", {}).get("tool_calls") or []:
            del call["id"]
    return reply["choices"], reply["usage"]["completion_tokens"]


@pytest.mark.parametrize("name", BODIES)
def test_a_reply_and_its_logprobs_are_the_same_with_drafts(tool_server, undrafted, name):
    before = tool_server.metrics()
    assert answer(tool_server, BODIES[name]) == answer(undrafted, BODIES[name])
    after = tool_server.metrics()
    assert 0 < after[ACCEPTED] - before[ACCEPTED] <= after[DRAFTED] - before[DRAFTED]


def test_a_stop_string_inside_a_draft_ends_the_reply_there(tool_server, undrafted):
    body = BODIES["greedy"] | {"logit_bias": {"300": 100}}
    piece = answer(undrafted, body)[0][0]["logprobs"]["tokens"][0]
    before = tool_server.metrics()
    for count in (24, 25, 26):
        stopped = answer(tool_server, body | {"stop": piece * count})
        assert stopped == answer(undrafted, body | {"stop": piece * count})
        assert stopped[1] == count
    after = tool_server.metrics()
    # Every guess is right, so one that is not accepted came at or after a stop.
    assert 0 < after[ACCEPTED] - before[ACCEPTED] < after[DRAFTED] - before[DRAFTED]


def test_replies_that_are_chosen_on_several_threads_are_the_same(serve, undrafted):
    server = serve("--threads", 2, "--spec-tokens", 3, *TOOL_TEMPLATE)
    replies = together(lambda body: answer(server, body), BODIES.values())
    assert replies == [answer(undrafted, body) for body in BODIES.values()]

    metrics = server.metrics()
    by_place = [metrics[f"vllm:spec_decode_num_accepted_tokens_per_pos_total/{i}"] for i in "012"]
    assert metrics[DRAFTS] >= by_place[0] >= by_place[1] >= by_place[2]
    assert 0 < sum(by_place) == metrics[ACCEPTED] < metrics[DRAFTED]
    assert metrics[GENERATED] == sum(count for _, count in replies)
    assert not any("spec_decode" in name for name in undrafted.metrics())
