"""Pulls one model for the program (src/tools/pull/pull.h).

It receives {"name", "home", "state", "update"} and ends with {"path"} or {"error"}. Before that it
may send {"quantize"}, to borrow the parent's llama.cpp, which answers {} or {"error"}.
"""

import errno
import select
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from kvkeep._jobs.channel import Channel
from kvkeep._jobs.pull.resolve import pull
from kvkeep.errors import ModelError

Reply = dict[str, object]
# (channel, home, state), and the request's other fields by keyword. Raises ModelError.
Answer = Callable[..., Reply]


def _interrupt_when_parent_goes(main_thread: int) -> None:
    hangup = select.poll()
    hangup.register(sys.stdin, select.POLLHUP)
    hangup.poll()
    signal.pthread_kill(main_thread, signal.SIGINT)


def _describe(error: Exception, name: str | None, home: Path) -> str:
    if isinstance(error, ModelError):
        return str(error)
    if name is None:
        return f"cannot use the models in {home}: {type(error).__name__}: {error}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"cannot store {name}: {error.strerror}. Weights go to {home} (KVKEEP_HOME), and "
            f"their settings to {constants.HF_HUB_CACHE} (HF_HOME)"
        )
    return f"cannot pull {name}: {type(error).__name__}: {error}"


def _pull_model(channel: Channel, home: Path, state: Path, *, name: str, update: bool) -> Reply:
    def quantize(source: Path, destination: Path, file_type: int) -> None:
        job = {"source": str(source), "destination": str(destination), "file_type": file_type}
        channel.send(quantize=job)
        if error := channel.receive().get("error"):
            raise ModelError(f"llama.cpp cannot quantise the model: {error}")

    return {"path": str(pull(name, home, quantize, state=state, update=update))}


def _serve(channel: Channel, answer: Answer) -> None:
    request = channel.receive()
    home, state = Path(request.pop("home")).absolute(), Path(request.pop("state"))
    try:
        channel.send(**answer(channel, home, state, **request))
    except Exception as error:
        channel.send(error=" ".join(_describe(error, request.get("name"), home).splitlines()))


def run(answer: Answer) -> None:
    """Replies to one request with what `answer` returns, or with its error."""
    warnings.simplefilter("ignore")  # They speak to a library's callers, not to our users.
    with suppress(KeyboardInterrupt):
        arguments = [threading.get_ident()]
        threading.Thread(target=_interrupt_when_parent_goes, args=arguments, daemon=True).start()
        try:
            _serve(Channel(), answer)
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)


def main() -> None:
    run(_pull_model)
