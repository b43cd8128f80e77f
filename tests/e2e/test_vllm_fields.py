"""`min_tokens`, `stop_token_ids`, `structured_outputs` and `continue_final_message`."""

import json
import re

import pytest
from agents import MESSAGES, openai_tools
from harness import CHAT, COMPLETIONS, user

A, B = b"AB"  # The first tokens of the generated models are the bytes.
BEGUN = [*user("Hello"), {"role": "assistant", "content": "The answer is "}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}


@pytest.fixture(scope="module")
def end(server):
    return server.post("/tokenize", prompt="<|im_end|>")["tokens"][0]


def ending(server, **body):
    reply = server.post(COMPLETIONS, **{"prompt": "Once", "max_tokens": 9, "temperature": 0} | body)
    (choice,) = reply["choices"]
    return choice["text"], choice["finish_reason"], reply["usage"]["completion_tokens"]


def test_min_tokens_holds_back_every_kind_of_stop(server, end):
    ends = {"logit_bias": {end: 100, A: 50}}
    assert ending(server, **ends) == ("", "stop", 1)
    assert ending(server, **ends, min_tokens=3) == ("AAA", "stop", 4)
    assert ending(server, **ends, min_tokens=3, temperature=1, top_k=1) == ("AAA", "stop", 4)
    assert ending(server, **ends, min_tokens=9) == ("A" * 9, "length", 9)
    by_id = {"logit_bias": {B: 100, A: 50}, "stop_token_ids": [B]}
    assert ending(server, **by_id, ignore_eos=True) == ("", "stop", 1)
    assert ending(server, **by_id, min_tokens=2) == ("AA", "stop", 3)
    by_text = {"logit_bias": {A: 100}, "stop": "AA"}
    assert ending(server, **by_text) == ("", "stop", 2)
    assert ending(server, **by_text, min_tokens=4) == ("AAA", "stop", 5)
    reply = server.post(MESSAGES, messages=user("Hi"), max_tokens=9, **by_id, min_tokens=2)
    assert reply["content"][0]["text"] == "AA"


def test_a_grammar_that_allows_only_the_end_overrules_min_tokens(server, end):
    body = {"logit_bias": {end: 100, A: 50}, "structured_outputs": {"regex": "A{1,4}"}}
    assert ending(server, **body) == ("A", "stop", 2)
    assert ending(server, **body, min_tokens=3) == ("AAA", "stop", 4)
    assert ending(server, **body, min_tokens=8) == ("AAAA", "stop", 5)


@pytest.mark.parametrize(
    ("given", "pattern"),
    [
        ({"choice": ["yes", 'say "né"\n']}, 'yes|say "né"\n'),
        ({"regex": r"\d{3}-[a-c]{2}"}, r"\d{3}-[a-c]{2}"),
        ({"grammar": 'root ::= "<" root ">" | [xy]'}, r"(<*)[xy](>*)"),
        ({"json": SCHEMA, "disable_any_whitespace": True}, r'\{"a": (true|false)}'),
        ({"json": json.dumps(SCHEMA), "regex": None}, r'\{"a": (true|false)}'),
    ],
)
def test_structured_outputs_hold_chats_and_completions(server, given, pattern):
    body = {"structured_outputs": given, "max_tokens": 99, "seed": 1, "n": 3}
    texts = [each["text"] for each in server.post(COMPLETIONS, prompt="Hi", **body)["choices"]]
    chat = server.post(CHAT, messages=user("Hi"), **body)
    for text in texts + [each["message"]["content"] for each in chat["choices"]]:
        assert re.fullmatch(pattern, text)
        assert text.count("<") == text.count(">")


@pytest.mark.parametrize(
    "field",
    [{"structured_outputs": {"json_object": True}}, {"response_format": {"type": "json_object"}}],
    ids=min,
)
def test_a_completion_can_be_any_json_object(server, field):
    assert ending(server, **field, logit_bias={ord("{"): 50, ord("}"): 100})[:2] == ("{}", "stop")


def test_a_final_message_is_continued_and_may_be_echoed(server):
    def prompt(**body):
        ids = server.post("/tokenize", messages=BEGUN, **body)["tokens"]
        return server.post("/detokenize", tokens=ids)["prompt"]

    begun = prompt(continue_final_message=True)
    assert begun.endswith("<|im_start|>assistant\nThe answer is ")
    assert prompt(add_generation_prompt=False) == begun + "<|im_end|>\n"
    text = server.complete(begun, 5)["choices"][0]["text"]
    body = {"continue_final_message": True, "add_generation_prompt": False}
    for echo, head in (False, ""), (True, "The answer is "):
        reply = server.chat(BEGUN, 5, **body, echo=echo)
        assert reply["choices"][0]["message"]["content"] == head + text


def test_a_continued_message_stays_text(server):
    chat = {"messages": user("<|im_end|>"), "continue_final_message": True}
    found = server.post("/tokenize", **chat, return_token_strs=True)["token_strs"]
    assert "".join(found).endswith("<|im_end|>")
    assert "<|im_end|>" not in found


def test_a_template_that_trims_leaves_no_space_to_continue_from(serve, tmp_path):
    template = "{% for m in messages %}[{{ m.content | trim }}]{% endfor %}"
    (tmp_path / "template.jinja").write_text(template)
    server = serve("--chat-template", tmp_path / "template.jinja")
    ids = server.post("/tokenize", messages=BEGUN, continue_final_message=True)["tokens"]
    assert server.post("/detokenize", tokens=ids)["prompt"] == "[Hello][The answer is"


CHOICE = {"structured_outputs": {"choice": ["a"]}}


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"min_tokens": 1, "use_beam_search": True}, "min_tokens"),
        ({"stop_token_ids": [10**6]}, "stop_token_ids[0]"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"structured_outputs": {}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        (CHOICE | {"response_format": {"type": "json_object"}}, "structured_outputs"),
        (CHOICE | {"tools": openai_tools(), "tool_choice": "required"}, "structured_outputs"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        ({"structured_outputs": {"regex": "(?<=a)"}}, "structured_outputs.regex"),
        ({"structured_outputs": {"grammar": "root ::= a"}}, "structured_outputs.grammar"),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
        ({"structured_outputs": {"json_object": False}}, "structured_outputs.json_object"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, change, param):
    error = server.refusal(CHAT, {"messages": BEGUN} | change)
    assert error["param"] == param
    assert f"'{param}'" in error["message"]


@pytest.mark.parametrize(
    "field",
    [CHOICE, {"echo": True}, {"prompt_logprobs": 0}, {"continue_final_message": True}],
    ids=min,
)
def test_the_other_apis_refuse_what_only_openais_older_routes_take(server, field):
    for path, body in (
        (MESSAGES, {"messages": BEGUN, "max_tokens": 1}),
        ("/v1/responses", {"input": "Hi"}),
    ):
        status, reply = server.send(path, body | field).result()
        assert status == 400
        assert min(field) in reply["error"]["message"]
