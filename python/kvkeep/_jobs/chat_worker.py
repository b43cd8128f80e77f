"""Renders one chat template, again and again, for the program (src/server/chat/chat_template.h).

The first message holds the template, its tokens and the limits, and is answered with {} or, if the
template does not compile, {"template_error"}. Each later one holds variables, and is answered with
{"pieces"} of text, {"template_error"} or {"dropped"}; or with {} if SIGUSR1 interrupts it.
"""

import json
import os
import re
import resource
import secrets
import signal
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import cached_property, partial
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from kvkeep._jobs.channel import Channel
from kvkeep._jobs.chat_probes import Variables, find_dropped, find_turn_tokens
from kvkeep._jobs.chat_tokens import ReservedTokens, role_follows

# A tenth of a busy core. At the lowest priority, every chat would wait long on a loaded server.
_NICENESS = 10
_REASONING_END = "</think>"
_PREFILL = "kvkeep.prefill"
_CONTINUE = "kvkeep.continue"
# Digits, which survive any change of case or escaping. The space shows whether a template trims.
_END_TAG = f"{secrets.randbelow(10**16):016} "
_EFFORT_HINT = "kvkeep.effort_hint"
_NEITHER_ASCII_NOR_MARK = re.compile("[^\x00-\x7e\ud800-\udfff]+")

Reply = dict[str, object]


class _GenerationTag(ext.Extension):
    """{% generation %} marks the assistant's text for training. It prints its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, and models were trained on neither."""
    text = json.dumps(
        value, ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if not ensure_ascii:
        return text
    return _NEITHER_ASCII_NOR_MARK.sub(lambda run: json.dumps(run[0])[1:-1], text)


def _raise(message: object) -> NoReturn:
    raise jinja2.TemplateError(str(message))


def compile_template(
    source: str, bos_token: str, eos_token: str, reserved: ReservedTokens
) -> jinja2.Template:
    """Gives the template the dialect and the variables that it has under transformers."""
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {
        "raise_exception": _raise,
        "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        "bos_token": reserved.mark(bos_token),
        "eos_token": reserved.mark(eos_token),
        "tools": None,
        "documents": None,
    }
    tree = environment.parse(source)
    reserved.mark_template(tree)
    return environment.from_string(tree)


class Renderer:
    """`tokens` has the lists of TemplateTokens, in src/server/chat/chat_template.h."""

    def __init__(self, source: str, tokens: dict[str, Any], max_output_bytes: int) -> None:
        self.reserved = ReservedTokens(tokens["reserved"])
        self._reply_marks, self._shown, self._hidden = (
            set(tokens[kind]) for kind in ("reply_marks", "shown", "hidden")
        )
        self._template = compile_template(source, tokens["bos"], tokens["eos"], self.reserved)
        self._max_output_bytes = max_output_bytes

    def answer(self, variables: Variables) -> Reply:
        marked = dict(variables)
        shows_all = variables.get("skip_special_tokens") is False
        if "messages" in variables:
            marked["messages"] = [self._mark(each, shows_all) for each in variables["messages"]]
        render = self._render_unfinished if variables.get(_CONTINUE) else self._render
        try:
            text = render(marked)
        except Exception:
            if _EFFORT_HINT not in marked or marked.pop("reasoning_effort") != marked[_EFFORT_HINT]:
                raise
            text = render(marked)
        if dropped := find_dropped(self._probe, marked):
            return {"dropped": dropped}
        prefill = {"role": "assistant", "content": variables.get(_PREFILL, "")}
        return {"pieces": self.reserved.split(text + self._mark(prefill, shows_all)["content"])}

    def _mark(self, message: Variables, shows_all: bool) -> Variables:
        """A reply that is sent back gets the tokens that it was made of, short of a new turn."""
        if message.get("role") != "assistant":
            return message
        marked = dict(message)
        if text := message.get("content"):
            marked["content"] = self.reserved.mark(text, partial(self._is_token, text, shows_all))
        if text := message.get("reasoning_content"):
            is_token = partial(self._is_token, text, shows_all)
            marked["reasoning_content"] = self.reserved.mark(
                text, lambda spelling, end: spelling != _REASONING_END and is_token(spelling, end)
            )
        return marked

    def _is_token(self, reply: str, shows_all: bool, spelling: str, end: int) -> bool:
        if spelling in self._reply_marks:
            return True
        # A reply spells a token that it does not show only if the model wrote it out as text.
        if spelling not in self._shown and not (shows_all and spelling in self._hidden):
            return False
        if spelling not in self._turn_tokens:
            return True
        return shows_all and self._turn_tokens[spelling] and not role_follows(reply, end)

    @cached_property
    def _turn_tokens(self) -> Mapping[str, bool]:
        return find_turn_tokens(self._probe, self.reserved)

    def _render(self, variables: Variables) -> str:
        text = bytearray()
        for piece in self._template.generate(variables):
            text += piece.encode(errors="surrogatepass")
            if len(text) > self._max_output_bytes:
                _raise(f"its output is longer than the limit of {self._max_output_bytes} bytes")
        return text.decode(errors="surrogatepass")

    def _render_unfinished(self, variables: Variables) -> str:
        """Up to the end of the last message's text."""
        *earlier, last = variables["messages"]
        tagged = last | {"content": last["content"] + _END_TAG}
        text = self._render(variables | {"messages": [*earlier, tagged]})
        head, found, tail = text.rpartition(_END_TAG.strip())
        if not found:
            _raise("it leaves out the last message, which 'continue_final_message' needs")
        return head if tail.startswith(" ") else head.rstrip()

    def _probe(self, variables: Variables) -> str | None:
        try:
            return self._render(variables)
        except MemoryError:
            raise
        except Exception:
            return None


class _Stopped(BaseException):
    """Not an Exception, which Jinja and the probes would take for the template's."""


class _Guard:
    """Runs a template's code, and turns whatever ends it into a reply."""

    def __init__(self, cpu_time_ms: int) -> None:
        self._cpu_seconds = cpu_time_ms / 1000
        self._is_running = False
        self.unmark: Callable[[str], str] = str
        for number in (signal.SIGUSR1, signal.SIGPROF):
            signal.signal(number, self._stop)

    def _stop(self, number: int, _frame: object) -> None:
        if self._is_running:
            self._is_running = False
            raise _Stopped(number)

    def run(self, work: Callable[[], Reply]) -> Reply:
        try:
            try:
                self._is_running = True
                signal.setitimer(signal.ITIMER_PROF, self._cpu_seconds)
                # SIGVTALRM ends the process, should it be stuck where no handler can run.
                signal.setitimer(signal.ITIMER_VIRTUAL, self._cpu_seconds + 2)
                return work()
            finally:
                self._is_running = False
        except _Stopped as stopped:
            is_late = stopped.args == (signal.SIGPROF,)
            return {"error": "it passed its time limit"} if is_late else {}
        except MemoryError:
            return {"template_error": "it needs more memory than its limit"}
        except Exception as error:
            at = f"line {error.lineno}: " if isinstance(error, jinja2.TemplateSyntaxError) else ""
            return {"template_error": self.unmark(f"{at}{error}"[:2000])}
        finally:
            for timer in (signal.ITIMER_PROF, signal.ITIMER_VIRTUAL):
                signal.setitimer(timer, 0)


def main() -> None:
    # A service manager signals every process, and the server needs this one while it drains.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    channel = Channel()
    setup = channel.receive()
    _, ceiling = resource.getrlimit(resource.RLIMIT_AS)
    if ceiling == resource.RLIM_INFINITY or ceiling > setup["memory_bytes"]:
        resource.setrlimit(resource.RLIMIT_AS, (setup["memory_bytes"],) * 2)

    guard = _Guard(setup["cpu_time_ms"])
    renderer = None

    def start() -> Reply:  # Jinja evaluates constants as it compiles.
        nonlocal renderer
        renderer = Renderer(setup["source"], setup["tokens"], setup["max_output_bytes"])
        guard.unmark = renderer.reserved.unmark
        os.nice(max(_NICENESS - os.nice(0), 0))  # A lowered thread may have started this process.
        return {}

    channel.send(**guard.run(start))
    while renderer is not None:
        channel.send(**guard.run(partial(renderer.answer, channel.receive())))
