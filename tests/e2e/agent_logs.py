"""Logs of chat requests, each with one fault planted or with that fault fixed."""

import json
import random
import uuid
from pathlib import Path

WORDS = ["order", "refund", "parcel", "account", "invoice", "policy", "answer", "check", "late"]
REQUESTS = 24
TOOL_TEMPLATE = "--chat-template", Path(__file__).parent / "templates/hermes.jinja"


def prose(seed, sentences):
    generator = random.Random(seed)
    return " ".join(" ".join(generator.choices(WORDS, k=8)) + "." for _ in range(sentences))


RULES = prose("rules", 14)
EXAMPLES = prose("examples", 14)


def chat(system, *turns, **extra):
    roles = ["system", *["user", "assistant"] * len(turns)]
    texts = [system, *turns]
    return {
        "messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]
    } | extra


def question(number):
    return prose(f"question {number}", 2)


def turns(conversation, count):
    """Ends with the user's."""
    return [prose(f"{conversation} {turn}", 3) for turn in range(2 * count - 1)]


def clock(number):
    return f"The time is 2031-05-04 09:{number:02}:07."


def session(number):
    return f"Session {uuid.UUID(int=random.Random(number).getrandbits(128))}"


def timestamp(number, fixed):
    if fixed:
        return chat(f"{RULES}\n{EXAMPLES}", f"{clock(number)}\n{question(number)}")
    return chat(f"{RULES}\n{clock(number)}\n{EXAMPLES}", question(number))


def identifier(number, fixed):
    """Conversations of three turns, each with an id of its own."""
    parts = [session(number // 3), RULES]
    return chat("\n".join(parts[::-1] if fixed else parts), *turns(number // 3, number % 3 + 1))


def retrieved_text(number, fixed):
    """From a small store, so that documents recur."""
    chosen = random.Random(number).sample(range(12), 2 + number % 2)
    documents = "".join(f"Document:\n{prose(f'document {each}', 4)}\n\n" for each in chosen)
    parts = [documents, f"{RULES}\n\n"]
    return chat("Be brief.", "".join(parts[::-1] if fixed else parts) + question(number))


def tool(number):
    properties = {name: {"type": "string"} for name in "zam"}
    function = {
        "name": f"tool_{number}",
        "description": prose(f"tool {number}", 2),
        "parameters": {"type": "object", "properties": properties},
    }
    return {"type": "function", "function": function}


def as_anthropic(body):
    system, *messages = body["messages"]
    functions = [dict(each["function"]) for each in body.get("tools", [])]
    tools = [{"input_schema": function.pop("parameters")} | function for function in functions]
    return {
        "system": [{"type": "text", "text": system["content"]}],
        "messages": messages,
        "tools": tools,
    }


def tool_order(number, fixed):
    order = range(5) if fixed else random.Random(number).sample(range(5), 5)
    return chat("Be brief.", question(number), tools=[tool(each) for each in order])


def rewritten_history(number, fixed):
    """Conversations of eight turns, of which the client keeps only the last three."""
    history = turns(number // 8, number % 8 + 1)
    return chat(RULES, *(history if fixed else history[-5:]))


FAULTS = {
    "timestamp": timestamp,
    "id": identifier,
    "retrieved_text": retrieved_text,
    "tool_order": tool_order,
    "rewritten_history": rewritten_history,
}


def log_of(fault, fixed=False):
    return [FAULTS[fault](number, fixed) for number in range(REQUESTS)]


def write_log(path, requests):
    path.write_text("".join(json.dumps(request) + "\n" for request in requests))
    return path
