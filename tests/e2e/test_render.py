"""What routers read: the render routes, and the server's facts."""

import json

import pytest
from agent_logs import as_anthropic, chat, tool
from harness import BLOCK, CHAT, COMPLETIONS, COMPUTED, GREEDY, cached, run, tokens, user, wait_for

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
WITH_TOOLS = chat("Be brief. <|im_end|>", "Where is my parcel?", tools=[tool(1), tool(2)])


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, WITH_TOOLS),
        (CHAT, {"messages": user("Go on " * 20), "continue_final_message": True}),
        (COMPLETIONS, {"prompt": "<|im_start|>a text " * 20}),
        (MESSAGES, as_anthropic(WITH_TOOLS)),
        (RESPONSES, {"instructions": "Be brief. " * 9, "input": "Hello", "max_output_tokens": 1}),
    ],
)
def test_rendered_tokens_are_those_that_generation_computes(tool_server, path, body):
    body = body | {"cache_salt": json.dumps([path, len(body)]), "max_tokens": 1}
    before = tool_server.wait_until_idle()[COMPUTED]
    rendered = tool_server.post(f"{path}/render", **body)
    [rendered] = rendered if path == COMPLETIONS else [rendered]
    assert tool_server.metrics()[COMPUTED] == before
    assert rendered["cache_salt"] == body["cache_salt"]

    ids, salt = rendered["token_ids"], {"cache_salt": body["cache_salt"]}
    usage = tool_server.post(path, **body)["usage"]
    assert usage.get("prompt_tokens", usage.get("input_tokens")) == len(ids) > BLOCK
    assert cached(tool_server.complete(ids, 1, **salt)) == (len(ids) - 1) // BLOCK * BLOCK
    assert cached(tool_server.complete([ids[0] + 1, *ids[1:]], 1, **salt)) == 0


def test_rendered_tokens_get_the_chats_answer(server):
    ids = server.post(f"{CHAT}/render", messages=user("Hello"))["token_ids"]
    [of_chat] = server.chat(user("Hello"), 4, logprobs=True)["choices"]
    [of_ids] = server.complete(ids, 4, logprobs=0)["choices"]
    scores = [token["logprob"] for token in of_chat["logprobs"]["content"]]
    assert scores == of_ids["logprobs"]["token_logprobs"]


def test_a_batch_renders_each_prompt_with_the_room_that_it_leaves(server):
    prompts = [tokens(1, 5), tokens(2, 8100)]
    body = {"prompt": prompts, "max_tokens": 100, "stream": True, "seed": 7, **GREEDY}
    first, second = server.post(f"{COMPLETIONS}/render", **body)
    assert [first["token_ids"], second["token_ids"]] == prompts
    assert [each["sampling_params"]["max_tokens"] for each in (first, second)] == [100, 92]
    assert first["request_id"] != second["request_id"]
    assert (first["model"], first["stream"], first["sampling_params"]["seed"]) == ("test", True, 7)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": user("Hi"), "model": "another"}),
        (CHAT, {"messages": user("1 " * 9000)}),
        (CHAT, {"messages": user("Hi"), "bad_words": ["a"]}),
        (CHAT, {"messages": user("Hi"), "system": "Another API's"}),
        (COMPLETIONS, {"prompt": ""}),
        (COMPLETIONS, {"prompt": [10**6]}),
        (COMPLETIONS, {"prompt": ["a"] * 257}),
        (MESSAGES, {"messages": [], "max_tokens": 1}),
        (RESPONSES, {"input": "1 " * 9000}),
    ],
)
def test_a_render_is_refused_as_its_generation_is(server, path, body):
    refusal = server.send(f"{path}/render", body).result()
    assert refusal == server.send(path, body).result()
    assert refusal[0] in (400, 404)


def test_a_render_needs_a_tenants_key_and_the_servers_facts_need_none(serve, tmp_path):
    tenants = [{"name": "batch", "api_key": "key", "min_priority": 3}]
    (tmp_path / "tenants.json").write_text(json.dumps({"tenants": tenants}))
    server = serve("--tenants", tmp_path / "tenants.json", "--block-size", 32)
    for path in (CHAT, COMPLETIONS, MESSAGES, RESPONSES):
        assert server.send(f"{path}/render", {}).result()[0] == 401
    assert server.as_caller("key").post(f"{CHAT}/render", messages=user("Hi"))["priority"] == 3

    assert server.get("/version") == (200, {"version": run("--version").stdout.split()[1]})
    assert server.get("/load") == (200, {"server_load": 0})
    assert server.get("/get_server_info") == (200, {"model_id": "test", "kv_block_size": 32})
    assert server.get("/kv_event_sources") == (200, {})


def test_the_load_counts_running_and_waiting_requests(serve, endless_model):
    server = serve("--max-num-seqs", 1, model=endless_model)
    body = {"prompt": [1], "max_tokens": -1, **GREEDY}
    calls = [server.send(COMPLETIONS, body) for _ in range(2)]
    wait_for(lambda: server.get("/load")[1] == {"server_load": 2})
    for call in calls:
        call.close()
    wait_for(lambda: server.get("/load")[1] == {"server_load": 0})
