"""A real model finishes a task with two tools through each library, on a server with no flag."""

import asyncio
import inspect
import json
import os

import agents
import anthropic
import litellm
import pydantic_ai
import pytest
from harness import PROGRAM, Server, user
from langchain.agents import create_agent
from langchain_core.exceptions import ContextOverflowError
from page_settings import PORT, defined_by

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydantic")  # About LiteLLM's types.

TASK = "What is the weather in Paris, and what time is it in Tokyo?"
MOST_TURNS = 4
MOST_TOKENS = 96
calls = []


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    calls.append(("get_weather", city))
    return f"The weather in {city} is 17 degrees and foggy."


def get_time(city: str) -> str:
    """Get the time in a city."""
    calls.append(("get_time", city))
    return f"The time in {city} is 9:41."


TOOLS = {tool.__name__: tool for tool in (get_weather, get_time)}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
NAMED = [{"name": name, "description": inspect.getdoc(tool)} for name, tool in TOOLS.items()]
FUNCTIONS = [tool | {"parameters": SCHEMA} for tool in NAMED]
CHAT_TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]


class PlainServer(Server):
    def _command(self, model, flags):
        return [PROGRAM, "serve", model]


@pytest.fixture(scope="module")
def server():
    if not (model := os.environ.get("KVKEEP_TEST_TOOL_MODEL")):
        pytest.skip("KVKEEP_TEST_TOOL_MODEL is not set")
    with PlainServer(model=model) as shared:
        assert shared.address[1] == PORT
        shared.name = shared.get("/v1/models")[1]["data"][0]["id"]
        yield shared


def chat_loop(ask):
    messages = user(TASK)
    for _ in range(MOST_TURNS):
        options = {"tools": CHAT_TOOLS, "temperature": 0, "max_tokens": MOST_TOKENS}
        message = ask(messages=messages, **options).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = TOOLS[call.function.name](**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    raise AssertionError(f"it is still calling tools: {calls}")


def with_chat_completions(server, stream):
    api = server.client().chat.completions

    def ask(**request):
        if not stream:
            return api.create(model=server.name, **request)
        with api.stream(model=server.name, **request) as events:
            return events.get_final_completion()

    return chat_loop(ask)


def with_litellm(server, stream):
    complete = defined_by("with_litellm.py", server.name)["complete"]

    def ask(**request):
        reply = complete(stream=stream, **request)
        return litellm.stream_chunk_builder(list(reply)) if stream else reply

    return chat_loop(ask)


def with_responses(server, stream):
    api = server.client().responses
    request = {"model": server.name, "temperature": 0, "max_output_tokens": MOST_TOKENS}
    request |= {"input": TASK, "tools": [{"type": "function"} | each for each in FUNCTIONS]}
    for _ in range(MOST_TURNS):
        if stream:
            with api.stream(**request) as events:
                reply = events.get_final_response()
        else:
            reply = api.create(**request)
        request["previous_response_id"] = reply.id
        request["input"] = [
            {
                "type": "function_call_output",
                "call_id": item.call_id,
                "output": TOOLS[item.name](**json.loads(item.arguments)),
            }
            for item in reply.output
            if item.type == "function_call"
        ]
        if not request["input"]:
            return reply.output_text
    raise AssertionError(f"it is still calling tools: {calls}")


def with_anthropic(server, stream):
    api = anthropic.Anthropic(base_url=server.url, api_key="none").messages
    request = {"model": server.name, "max_tokens": MOST_TOKENS, "extra_body": {"temperature": 0}}
    request |= {
        "messages": user(TASK),
        "tools": [each | {"input_schema": SCHEMA} for each in NAMED],
    }
    for _ in range(MOST_TURNS):
        if stream:
            with api.stream(**request) as events:
                reply = events.get_final_message()
        else:
            reply = api.create(**request)
        results = [
            {"type": "tool_result", "tool_use_id": use.id, "content": TOOLS[use.name](**use.input)}
            for use in reply.content
            if use.type == "tool_use"
        ]
        if not results:
            return reply.content[0].text
        request["messages"] += [{"role": "assistant", "content": reply.content}, *user(results)]
    raise AssertionError(f"it is still calling tools: {calls}")


def with_agents_sdk(server, stream):
    agent = agents.Agent(
        "assistant",
        model=defined_by("with_agents.py", server.name)["model"],
        tools=[agents.function_tool(tool) for tool in TOOLS.values()],
        model_settings=agents.ModelSettings(temperature=0, max_tokens=MOST_TOKENS),
    )

    async def run():
        if not stream:
            return await agents.Runner.run(agent, TASK, max_turns=MOST_TURNS)
        result = agents.Runner.run_streamed(agent, TASK, max_turns=MOST_TURNS)
        assert [event async for event in result.stream_events()]
        return result

    return asyncio.run(run()).final_output


def with_pydantic_ai(server, stream):
    agent = pydantic_ai.Agent(
        defined_by("with_pydantic_ai.py", server.name)["model"],
        tools=list(TOOLS.values()),
        model_settings={"temperature": 0, "max_tokens": MOST_TOKENS},
    )
    limits = pydantic_ai.UsageLimits(request_limit=MOST_TURNS)

    async def run():
        if not stream:
            return (await agent.run(TASK, usage_limits=limits)).output
        async with agent.run_stream(TASK, usage_limits=limits) as result:
            return await result.get_output()

    return asyncio.run(run())


def with_langchain(server, stream):
    model = defined_by("with_langchain.py", server.name)["model"]
    options = {"temperature": 0, "max_tokens": MOST_TOKENS, "streaming": stream}
    agent = create_agent(model.model_copy(update=options), list(TOOLS.values()))
    state = agent.invoke({"messages": user(TASK)}, {"recursion_limit": 2 * MOST_TURNS})
    return state["messages"][-1].text


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    "run",
    [
        with_chat_completions,
        with_responses,
        with_anthropic,
        with_agents_sdk,
        with_pydantic_ai,
        with_langchain,
        with_litellm,
    ],
)
def test_a_task_with_two_tools_ends_rightly(server, run, stream):
    calls.clear()
    answer = run(server, stream)
    assert sorted(calls) == [("get_time", "Tokyo"), ("get_weather", "Paris")], answer
    assert "17" in answer and "9:41" in answer


def test_langchain_and_litellm_know_an_overflow(server):
    messages = user("word " * 9000)
    with pytest.raises(ContextOverflowError):
        defined_by("with_langchain.py", server.name)["model"].invoke(messages)
    with pytest.raises(litellm.ContextWindowExceededError):
        defined_by("with_litellm.py", server.name)["complete"](messages)
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion("anthropic/any", messages, api_base=server.url, api_key="none")
