"""A child's end of the JSON-lines socket of src/server/chat/python_process.h."""

import json
import os
import sys
from typing import Any


class Channel:
    """Takes over standard input and output. What libraries print then goes to standard error."""

    def __init__(self) -> None:
        self._output = os.dup(1)
        os.dup2(2, 1)

    def receive(self) -> Any:
        """The next message. Exits quietly if the parent has gone."""
        try:
            line = sys.stdin.buffer.readline()
        except ConnectionError:
            sys.exit()
        if not line.endswith(b"\n"):
            sys.exit()
        return json.loads(line)

    def send(self, **fields: object) -> None:
        """Exits quietly if the parent has gone."""
        line = json.dumps(fields, ensure_ascii=False).encode(errors="replace") + b"\n"
        try:
            with open(self._output, "wb", closefd=False) as output:
                output.write(line)
        except ConnectionError:
            sys.exit()
