"""The real Codex and Claude Code programs, on a model that is scripted to read files."""

import base64
import contextlib
import json
import re
import subprocess
from itertools import pairwise
from pathlib import Path

import claude_agent_sdk
import codex_cli_bin
import pytest
from harness import BLOCK
from page_settings import CONTEXT_ON_PAGE, settings
from scripted_model import ScriptedModel, ScriptedServer

TURNS = 10
CONTEXT = 57344  # Ten short notes fit, and ten long ones do not.
DONE = "I have read them all."
SUMMARY = "So far I have read some of the notes."
PATIENCE_S = 600
PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGNgYGAAAAAEAAH2FzhVAAAAAElFTkSuQmCC"
)


class Agent:
    """A program with a new home, the page's settings, and no telemetry or updates."""

    def __init__(self, folder):
        self.home, self.project, self.tmp = folder / "home", folder / "project", folder / "tmp"
        self.project.mkdir()
        self.tmp.mkdir()
        self.settings = self.home / self.SETTINGS
        self.settings.parent.mkdir(parents=True)
        self.settings.write_text(settings(self.settings.name, "test"))

    def start(self, *command, **variables):
        variables |= {"HOME": str(self.home), "TMPDIR": str(self.tmp), "PATH": "/usr/bin:/bin"}
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = "timeout", str(PATIENCE_S), *command
        return subprocess.Popen(command, cwd=self.project, env=variables, text=True, **pipes)

    def run(self, prompt, goes_on=False):
        with self.start_turn(prompt, goes_on) as process:
            printed = process.communicate()
        return subprocess.CompletedProcess(process.args, process.returncode, *printed)


class Codex(Agent):
    SETTINGS = ".codex/config.toml"
    ASKS_FOR_SUMMARY = "CONTEXT CHECKPOINT COMPACTION"

    def start(self, *arguments):
        quiet = "analytics.enabled", "feedback.enabled", "check_for_update_on_startup"
        flags = (f"--config={key}=false" for key in quiet)
        return super().start(codex_cli_bin.bundled_codex_path(), *flags, *arguments)

    def start_turn(self, prompt, goes_on):
        session = ["resume", "--last"] if goes_on else []
        return self.start("exec", "--skip-git-repo-check", *session, prompt)

    def compact(self, thread):
        """What `/compact` does, through the protocol of Codex's own front ends."""
        requests = {
            "initialize": {"clientInfo": {"name": "test", "version": "1"}},
            "thread/resume": {"threadId": thread},
            "thread/compact/start": {"threadId": thread},
        }
        with self.start("app-server") as process:
            messages = map(json.loads, process.stdout)
            for method, params in requests.items():
                request = {"id": method, "method": method, "params": params}
                print(json.dumps(request), file=process.stdin, flush=True)
                assert "error" not in next(each for each in messages if each.get("id") == method)
            assert any(each.get("method") == "turn/completed" for each in messages)
            process.communicate()

    def read(self, path):
        return "exec_command", {"cmd": f"cat {path}", "login": False}

    def look_at(self, path):
        return "view_image", {"path": str(path)}


class ClaudeCode(Agent):
    SETTINGS = ".claude/settings.json"
    ASKS_FOR_SUMMARY = "<summary>"

    def start_turn(self, prompt, goes_on):
        program = Path(claude_agent_sdk.__file__).parent / "_bundled/claude"
        quiet = "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_UPDATES"
        session = ["--continue"] if goes_on else []
        return self.start(program, "--print", *session, prompt, **dict.fromkeys(quiet, "1"))

    def read(self, path):
        return "Read", {"file_path": str(path)}

    look_at = read


@pytest.fixture(params=[Codex, ClaudeCode])
def agent(request, tmp_path):
    return request.param(tmp_path)


def history(request):
    return request.get("messages") or request["input"]


def script(agent, calls):
    """Makes each of the calls in a turn of its own, and sums up whenever it is asked to."""
    calls = list(calls)

    def answer(request):
        if agent.ASKS_FOR_SUMMARY in json.dumps(history(request)[-2:]):
            return SUMMARY
        if not request.get("tools") or not calls:
            return DONE
        name, arguments = calls.pop(0)
        return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"

    return answer


@pytest.fixture
def serve(agent, tmp_path):
    def start(calls):
        upstream = ScriptedServer("hermes.jinja", tmp_path, context=CONTEXT)
        stack.enter_context(upstream)
        return stack.enter_context(ScriptedModel(upstream, script(agent, calls)))

    with contextlib.ExitStack() as stack:
        yield start


def read_notes(agent, lines):
    for number in range(TURNS):
        path = agent.project / f"{number}.txt"
        path.write_text(f"This is note {number}.\n" + ("0123456789" * 10 + "\n") * lines)
        yield agent.read(path)


def assert_done(result):
    assert (result.returncode, result.stdout.strip()) == (0, DONE), result.stderr


def assert_every_note_was_sent(exchanges):
    sent = json.dumps([history(each.request) for each in exchanges])
    assert [number for number in range(TURNS) if f"This is note {number}." not in sent] == []


def assert_each_turn_hits_the_last(exchanges):
    """What a turn repeats is the prompt and the reply of the one before it."""
    turns = [each.tokens for each in exchanges if each.request.get("tools")]
    assert turns[0][1] == 0
    for (prompt, _, reply), (_, hits, _) in pairwise(turns):
        print(f"{hits} of {prompt + reply} repeated tokens hit")
        assert hits >= 0.95 * (prompt + reply)
        assert hits > prompt - BLOCK  # 95% would pass if only the long system prompt hit.


def test_a_loop_of_ten_calls_hits_at_every_turn(agent, serve):
    model = serve(read_notes(agent, lines=5))
    assert_done(agent.run("Read the notes."))
    assert {each.status for each in model.exchanges} == {200}
    assert_every_note_was_sent(model.exchanges[-1:])
    assert_each_turn_hits_the_last(model.exchanges)


def test_an_overflow_makes_it_compact_and_go_on(agent, serve):
    """The server has less context than the agent was told."""
    model = serve(read_notes(agent, lines=80))
    result = agent.run("Read the notes.")
    if isinstance(agent, Codex):  # It knows the error, but leaves the remedy to its user.
        assert "ran out of room" in result.stderr
        agent.compact(re.search(r"session id: (\S+)", result.stderr)[1])
        result = agent.run("Go on.", goes_on=True)
    assert_done(result)
    assert any(each.overflowed for each in model.exchanges)
    assert SUMMARY in json.dumps(model.exchanges[-1].request)
    assert_every_note_was_sent(model.exchanges)


@pytest.mark.parametrize("agent", [Codex], indirect=True)
def test_it_compacts_in_time_if_it_knows_the_context(agent, serve):
    told = agent.settings.read_text().replace(str(CONTEXT_ON_PAGE), str(CONTEXT))
    agent.settings.write_text(told)
    model = serve(read_notes(agent, lines=80))
    assert_done(agent.run("Read the notes."))
    assert not any(each.overflowed for each in model.exchanges)
    assert SUMMARY in json.dumps(model.exchanges[-1].request)
    assert_every_note_was_sent(model.exchanges)


def test_the_conversation_goes_on_after_it_looks_at_an_image(agent, serve):
    (path := agent.project / "pixel.png").write_bytes(base64.b64decode(PIXEL))
    model = serve([agent.look_at(path)])
    assert_done(agent.run("Look at the picture."))
    assert_done(agent.run("And now?", goes_on=True))
    assert {each.status for each in model.exchanges} == {200}
    assert "image/png" in json.dumps(history(model.exchanges[-1].request))


@pytest.mark.parametrize("agent", [ClaudeCode], indirect=True)
def test_loading_a_tool_keeps_the_prefix(agent, serve):
    search = "ToolSearch", {"query": "select:NotebookEdit", "max_results": 1}
    model = serve([search, next(read_notes(agent, lines=1))])
    assert_done(agent.run("Find a tool."))
    last = model.exchanges[-1].request
    assert "tool_reference" in json.dumps(history(last))
    assert "NotebookEdit" in [tool["name"] for tool in last["tools"] if tool.get("defer_loading")]
    assert_each_turn_hits_the_last(model.exchanges)
