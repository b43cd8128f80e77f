"""A server whose model says what it is told to, and a tool loop through each official client."""

import json
import subprocess
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import anthropic
import make_models
from harness import PROGRAM, Server, user

TEMPLATES = Path(__file__).parent / "templates"
MESSAGES = "/v1/messages"


def closed(**properties):
    shape = {"properties": properties, "required": list(properties), "additionalProperties": False}
    return {"type": "object"} | shape


SCHEMAS = {
    "weather": closed(city={"type": "string", "maxLength": 24}),
    "add": closed(z={"type": "integer", "minimum": 0, "maximum": 99}, a={"enum": [1, 2]}),
}


def openai_tools(schemas=SCHEMAS, **extra):
    functions = [{"name": name, "parameters": shape} | extra for name, shape in schemas.items()]
    return [{"type": "function", "function": function} for function in functions]


def anthropic_tools():
    return [{"name": name, "input_schema": shape} for name, shape in SCHEMAS.items()]


def anthropic_client(server, api_key="none"):
    http_client = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(
        base_url=server.url, api_key=api_key, max_retries=0, http_client=http_client
    )


class ScriptedServer(Server):
    """Its vocabulary has each of `pieces` as one token, and `marks` as control tokens."""

    def __init__(
        self, template, folder, pieces=(), marks=("<tool_call>", "</tool_call>"), context=16384
    ):
        marks = [*make_models.SPECIAL_TOKENS, *marks]
        listed = list(dict.fromkeys([*make_models.TOKENS, *marks, *map(self._spell, pieces)]))
        self.ids = {token: index for index, token in enumerate(listed)}
        with mock.patch.multiple(make_models, TOKENS=listed, SPECIAL_TOKENS=marks):
            model = make_models.Builder(folder / "model.gguf", "llama")
            make_models.dense(model)
            model.write()
        self.request_log = folder / "requests.jsonl"
        super().__init__(
            TEMPLATES / template,
            context,
            self.request_log,
            model=folder / "model.gguf",
            defaults=(),
            stdin=subprocess.PIPE,
        )

    def _command(self, model, flags):
        return [PROGRAM.parent / "tests/e2e/scripted_server", model, *flags]

    @staticmethod
    def _spell(piece):
        return "".join(make_models.BYTES[byte] for byte in piece)

    def say(self, reply):
        """The next reply: a text, tokenised as a prompt is, or a list of its tokens' bytes."""
        if isinstance(reply, str):
            ids = self.post("/tokenize", prompt=reply)["tokens"]
        else:
            ids = [self.ids[self._spell(piece)] for piece in reply]
        self.process.stdin.write(
            " ".join(map(str, [*ids, self.ids["<|im_end|>"]])).encode() + b"\n"
        )
        self.process.stdin.flush()


@dataclass
class Turn:
    text: str
    calls: list  # Of (name, arguments).
    wants_results: bool
    cached_tokens: int
    total_tokens: int


class OpenAiAgent:
    """Each step sends the history, and adds the client's own object for the reply, and results."""

    def __init__(self, client, stream):
        self.api, self.stream = client.chat.completions, stream
        self.messages = user("What is the weather in Paris, and what is 40 + 2?")

    def step(self, force=None):
        ask = {"model": "test", "messages": self.messages, "tools": openai_tools()}
        ask |= {"temperature": 0, "max_tokens": 200}
        if force:
            ask["tool_choice"] = {"type": "function", "function": {"name": force}}
        if self.stream:
            with self.api.stream(**ask, stream_options={"include_usage": True}) as events:
                reply = events.get_final_completion()
        else:
            reply = self.api.create(**ask)
        message, usage = reply.choices[0].message, reply.usage
        calls = message.tool_calls or []
        assert len({call.id for call in calls}) == len(calls)
        self.messages.append(message)
        for call in calls:
            self.messages.append({"role": "tool", "tool_call_id": call.id, "content": "42"})
        return Turn(
            message.content or "",
            [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            {"tool_calls": True, "stop": False, "length": False}[reply.choices[0].finish_reason],
            usage.prompt_tokens_details.cached_tokens,
            usage.total_tokens,
        )


class AnthropicAgent:
    def __init__(self, client, stream):
        self.api, self.stream = client.messages, stream
        self.messages = user("What is the weather in Paris, and what is 40 + 2?")

    def step(self, force=None):
        ask = {"model": "claude", "messages": self.messages, "tools": anthropic_tools()}
        ask |= {"extra_body": {"temperature": 0}, "max_tokens": 200}
        if force:
            ask["tool_choice"] = {"type": "tool", "name": force}
        if self.stream:
            with self.api.stream(**ask) as events:
                reply = events.get_final_message()
        else:
            reply = self.api.create(**ask)
        calls = [block for block in reply.content if block.type == "tool_use"]
        self.messages.append({"role": "assistant", "content": reply.content})
        results = [{"type": "tool_result", "tool_use_id": c.id, "content": "42"} for c in calls]
        self.messages += user(results) if results else []
        usage = reply.usage
        return Turn(
            "".join(block.text for block in reply.content if block.type == "text"),
            [(call.name, call.input) for call in calls],
            {"tool_use": True, "end_turn": False, "max_tokens": False}[reply.stop_reason],
            usage.cache_read_input_tokens,
            usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens,
        )


def agent_maker(sdk, server):
    """Makes agents that share one client."""
    if sdk == "openai":
        return partial(OpenAiAgent, server.client())
    return partial(AnthropicAgent, anthropic_client(server))
