"""kvkeep lint, against what the server then reports."""

import json
from itertools import permutations

import pytest
from agent_logs import (
    EXAMPLES,
    FAULTS,
    REQUESTS,
    RULES,
    TOOL_TEMPLATE,
    as_anthropic,
    chat,
    clock,
    log_of,
    prose,
    question,
    session,
    tool,
    turns,
    write_log,
)
from harness import BLOCK, CHAT, LLAMA, cached, run, tokens, user


@pytest.fixture
def lint(tmp_path):
    def findings(requests, *flags):
        path = write_log(tmp_path / "log.jsonl", requests)
        result = run("lint", path, "--model", LLAMA, *TOOL_TEMPLATE, "--json", *flags)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return findings


def served(server, requests, salt):
    """The hit rate, and the tokens that missed."""
    replies = [server.post(CHAT, **body, max_tokens=1, cache_salt=salt) for body in requests]
    total, hits = (
        sum(reply["usage"]["prompt_tokens"] for reply in replies),
        sum(map(cached, replies)),
    )
    return hits / total, total - hits


def kinds(report):
    return sorted(finding["kind"] for finding in report["findings"])


@pytest.mark.parametrize(
    ("fault", "line", "field", "character"),
    [
        ("timestamp", 1, "messages[0].content", len(RULES) + 1),
        ("id", 1, "messages[0].content", 0),
        ("retrieved_text", 1, "messages[1].content", len("Document:\n")),
        ("tool_order", 2, "tools[0]", None),
        ("rewritten_history", 4, "messages[1]", None),
    ],
)
def test_a_fault_is_found_and_priced_as_the_server_prices_it(
    lint, tool_server, fault, line, field, character
):
    report = lint(log_of(fault))
    (finding,) = report["findings"]
    assert [finding[key] for key in ("kind", "line", "field", "character")] == [
        fault,
        line,
        field,
        character,
    ]
    rate, missed = served(tool_server, log_of(fault), f"{fault} as sent")
    fixed_rate, fixed_missed = served(tool_server, log_of(fault, fixed=True), f"{fault} fixed")
    assert report["hit_rate"] == pytest.approx(rate, abs=0.001)
    assert finding["hit_rate_if_fixed"] == pytest.approx(fixed_rate, abs=0.02)
    assert finding["tokens_lost"] == pytest.approx(missed - fixed_missed, rel=0.1)
    assert report["hit_rate_if_fixed"] == finding["hit_rate_if_fixed"] > rate + 0.1


@pytest.mark.parametrize("fixed", [False, True])
def test_a_cache_mark_that_moves_neither_hides_a_fault_nor_is_one(lint, fixed):
    def marked(body):
        *earlier, last = body["messages"]
        part = {"type": "text", "text": last["content"], "cache_control": {"type": "ephemeral"}}
        return as_anthropic({"messages": earlier + user([part])})

    report = lint(map(marked, log_of("rewritten_history", fixed)))
    assert kinds(report) == ([] if fixed else ["rewritten_history"])


def test_a_mixed_log_shows_every_fault_and_its_clean_twin_none(lint):
    def mixed(fixed):
        logs = [[body | {"cache_salt": fault} for body in log_of(fault, fixed)] for fault in FAULTS]
        return [body for row in zip(*logs, strict=True) for body in row]

    assert kinds(lint(mixed(fixed=False))) == sorted(FAULTS)
    clean = lint(mixed(fixed=True))
    assert (clean["findings"], clean["caching_helps"]) == ([], True)


def test_a_fault_does_not_hide_the_next(lint):
    report = lint(
        [
            chat(f"{clock(n)}\n{RULES[:150]}\n{session(n)}\n{EXAMPLES}", question(n))
            for n in range(9)
        ]
    )
    assert kinds(report) == ["id", "timestamp"]
    assert max(finding["hit_rate_if_fixed"] for finding in report["findings"]) < 0.25
    assert report["hit_rate_if_fixed"] > 0.65


def test_two_applications_faults_in_the_same_place_are_told_apart(lint):
    starts = [(f"{clock(n)} {RULES}", f"{session(n)}. {EXAMPLES}") for n in range(6)]
    systems = [f"{start} {prose('footer', 3)}" for pair in starts for start in pair]
    assert kinds(lint([chat(system, "Hello") for system in systems])) == ["id", "timestamp"]


def parts(*texts):
    return {"messages": user([{"type": "text", "text": text} for text in texts])}


def stamped_tool(number):
    stamped = tool(0)
    stamped["function"]["description"] += f" {clock(number)}"
    return stamped


@pytest.mark.parametrize(
    ("field", "make"),
    [
        ("prompt", lambda n: {"prompt": f"{clock(n)} {RULES} {question(n)}"}),
        ("messages[0].content[0].text", lambda n: parts(clock(n), RULES, question(n))),
        ("messages[0].content", lambda n: chat(f"{RULES} {clock(n)}", *turns("one", n + 1))),
        ("messages[0].content", lambda n: chat(clock(n), question(n), tools=[tool(0), tool(1)])),
        ("system[0].text", lambda n: as_anthropic(chat(clock(n), question(n), tools=[tool(0)]))),
        (
            "tools[0].function.description",
            lambda n: chat("Hello.", question(n), tools=[stamped_tool(n), tool(1)]),
        ),
    ],
)
def test_a_timestamp_is_found_wherever_it_stands(lint, field, make):
    (finding,) = lint(map(make, range(6)))["findings"]
    assert (finding["kind"], finding["field"], finding["text"]) == ("timestamp", field, clock(0))


def test_keys_that_change_order_are_a_fault_and_a_billing_line_is_not(lint):
    def shuffled(number):
        tools = [tool(each) for each in range(3)]
        keys = list(permutations("zam"))[number]
        tools[0]["function"]["parameters"]["properties"] = {key: {"type": "string"} for key in keys}
        return chat(f"x-anthropic-billing-header: cch=abc{number}123;\n{RULES}", "Hi", tools=tools)

    requests = list(map(shuffled, range(6)))
    assert kinds(lint(requests)) == ["tool_order"]
    assert kinds(lint(requests, "--keep-billing-header")) == ["id", "tool_order"]


def test_what_is_common_by_chance_is_no_fault(lint):
    """Two applications share a footer, and their conversations share a long answer."""
    requests = []
    for n in range(12):
        history = [question(n), EXAMPLES, "Thanks", "Done.", "Thanks"]
        system = f"{prose(n % 2, 14)} {prose('footer', 3)}"
        requests += [chat(system, *history[:count]) for count in (1, 3, 5)]
    assert lint(requests)["findings"] == []


def test_a_fault_that_costs_next_to_nothing_is_left_out(lint):
    stamped = [{"prompt": f"{clock(n)} {RULES[:200]}"} for n in range(2)]
    assert kinds(lint(stamped)) == ["timestamp"]
    assert kinds(lint(stamped + [{"prompt": tokens(1, 8000)}] * 5)) == []


def test_the_servers_own_replies_are_counted_apart(lint):
    first, reply = user(RULES), {"role": "assistant", "content": EXAMPLES}
    report = lint([{"messages": first}, {"messages": [*first, reply, *user("Why?")]}])
    assert report["hit_rate"] < 0.35
    assert report["hit_rate_with_replies"] > 0.6


def test_salts_share_nothing_and_hits_come_in_blocks(lint):
    batch = {"prompt": [tokens(1, 64), tokens(1, 64)]}
    assert lint([batch])["cached_tokens"] == 64 - BLOCK
    assert lint([batch], "--block-size", 1)["cached_tokens"] == 63
    assert lint([{"prompt": tokens(1, 64), "cache_salt": s} for s in "ab"])["cached_tokens"] == 0


def test_the_text_report_and_the_exit_status(tmp_path):
    def report(requests, *flags):
        result = run("lint", write_log(tmp_path / "log", requests), "--model", LLAMA, *flags)
        return result.returncode, result.stdout

    status, text = report([{"prompt": prose(n, 10)} for n in range(REQUESTS)])
    assert (status, "caching cannot help" in text) == (0, True)
    stamped = [{"prompt": f"\x1b[2J{clock(n)}\n{RULES}"} for n in range(10)]
    status, text = report(stamped, "--min-hit-rate", 0.6)
    assert (status, "line 1, prompt, character 0" in text, "\x1b" in text) == (1, True, False)
    status, text = report([{"prompt": RULES}] * 10, "--min-hit-rate", 0.6)
    assert (status, "No faults found" in text) == (0, True)


BODIES = [{"prompt": f'é "}}\\" {RULES}'}, {"prompt": f'é "}}\\" {RULES} More.'}]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + "\r\n\r\n".join(json.dumps(body, ensure_ascii=False) for body in BODIES),
        json.dumps(BODIES, indent=2),
        "\n".join(json.dumps({"custom_id": "1", "body": body}) for body in BODIES),
    ],
)
def test_a_log_reads_the_same_however_it_was_saved(lint, tmp_path, text):
    (tmp_path / "saved").write_bytes(text.encode())
    assert json.loads(run("lint", tmp_path / "saved", "--model", LLAMA, "--json").stdout) == lint(
        BODIES
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n", "has no request"),
        (b'{"prompt": "a"}\n\n{"prompt": "a\n{"prompt": "a"}', "line 3: The request is not valid"),
        (b'{"prompt": "a"}\n{"prompt": ', "line 2: The request is not valid"),
        ('{"prompt": "a"}'.encode("utf-16"), "UTF-8"),
        (b'{"a":' * 100 + b"1" + b"}" * 100, "limit of 64 levels"),
        (
            b'{"other": "a"}',
            "line 1: The request must have one of 'messages', 'prompt' and 'input'",
        ),
    ],
)
def test_a_bad_log_is_refused_with_its_cause(tmp_path, content, cause):
    (tmp_path / "log").write_bytes(content)
    result = run("lint", tmp_path / "log", "--model", LLAMA)
    assert (result.returncode, result.stdout) == (1, "")
    assert cause in result.stderr


def test_what_the_server_would_refuse_is_skipped_and_counted(lint):
    report = lint([{"prompt": "a"}, {"prompt": tokens(1, 9000)}, {"messages": []}])
    assert (report["requests"], report["skipped"], report["prompt_tokens"]) == (1, 2, 1)
