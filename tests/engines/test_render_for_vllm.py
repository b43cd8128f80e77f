"""The render routes' replies, as vLLM's own type for them reads them."""

import vllm_cpu_shim  # noqa: F401
from harness import CHAT, COMPLETIONS, Server, user
from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest


def test_vllm_reads_a_rendered_request():
    options = {"max_tokens": 9, "temperature": 0.5, "top_k": 4, "seed": 7, "cache_salt": "salt"}
    with Server() as server:
        replies = [server.post(f"{CHAT}/render", messages=user("Hello"), **options)]
        replies += server.post(f"{COMPLETIONS}/render", prompt=["One", "Two"], **options)
    for reply in replies:
        assert set(reply) <= set(GenerateRequest.model_fields)
        read = GenerateRequest.model_validate(reply)
        assert (read.token_ids, read.cache_salt) == (reply["token_ids"], "salt")
        sent = reply["sampling_params"]
        assert {name: getattr(read.sampling_params, name) for name in sent} == sent
        assert (sent["max_tokens"], sent["temperature"], sent["top_k"]) == (9, 0.5, 4)
