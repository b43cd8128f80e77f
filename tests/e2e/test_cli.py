"""The program's commands and flags."""

import os
import re
import socket
import subprocess
from pathlib import Path

import pytest
from harness import (
    BLOCK,
    CHAT,
    COMPLETIONS,
    COMPUTED,
    FREE,
    GREEDY,
    HELD,
    KV_BYTES_PER_TOKEN,
    LLAMA,
    MODELS,
    PROGRAM,
    RUNNING,
    cached,
    run,
    tokens,
    user,
)


def test_version_and_help():
    assert re.fullmatch(r"kvkeep \d+\.\d+\.\d+\n", run("--version").stdout)
    bare = run()
    assert bare.returncode == 2
    assert "serve" in bare.stderr


def test_pull_prints_only_the_path():
    result = run("pull", LLAMA)
    assert (result.returncode, result.stdout) == (0, f"{LLAMA}\n")


@pytest.mark.parametrize("command", ["pull", "plan"])
def test_output_that_cannot_be_written_is_an_error(command):
    assert run(command, LLAMA).returncode == 0
    with Path("/dev/full").open("w") as full:
        result = subprocess.run([PROGRAM, command, LLAMA], stdout=full, stderr=subprocess.PIPE)
    assert result.returncode == 1
    assert b"cannot write to standard output" in result.stderr


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--port", 65536),
        ("--host", ""),
        ("--kv-cache-memory", "2G"),
        ("--kv-cache-memory", 512),
        ("--kv-cache-memory", "999TiB"),
        ("--max-model-len", 0),
        ("--max-num-seqs", 0),
        ("--max-num-batched-tokens", "many"),
        ("--block-size", 48),
        ("--threads", -1),
        ("--no-such-flag", 1),
    ],
)
def test_a_bad_flag_is_named_before_the_model_is_looked_for(flag, value):
    result = run("serve", "absent.gguf", flag, value)
    assert result.returncode in (1, 2)
    assert flag in result.stderr
    assert "absent.gguf" not in result.stderr


def test_a_port_in_use_is_reported_before_the_model_is_looked_for(server):
    result = run("serve", "absent.gguf", "--port", server.address[1])
    assert result.returncode == 1
    assert f"port {server.address[1]}: Address already in use" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.gguf"], "absent.gguf"),
        ([MODELS / "dream.gguf"], "dream"),
        ([LLAMA, "--max-model-len", 9000], "8192"),
        ([LLAMA, "--kv-cache-memory", "4KiB"], "KV cache"),
    ],
)
def test_what_cannot_be_served_is_refused_with_its_cause(arguments, cause):
    result = run("serve", *arguments, "--port", 0)
    assert result.returncode == 1
    assert cause in result.stderr


def test_defaults_follow_the_model_and_the_cpus_allowed(serve):
    one_cpu = {min(os.sched_getaffinity(0))}
    server = serve(defaults=(), preexec_fn=lambda: os.sched_setaffinity(0, one_cpu))
    assert server.address[0] == "127.0.0.1"
    [entry] = server.get("/v1/models")[1]["data"]
    assert (entry["id"], entry["max_model_len"]) == (str(LLAMA), 8192)
    assert "threads: 1\n" in server.log()
    assert 16 << 20 <= server.metrics()[FREE] <= 4 << 30


def test_start_up_says_what_fits_and_why_the_context_is_capped(serve):
    server = serve("--kv-cache-memory", "1 mib")
    assert server.metrics()[FREE] == 1 << 20
    assert "2048 tokens fit" in server.log()
    assert re.search("Context: 2048 tokens, not 8192.*--kv-cache-memory", server.log())
    assert re.search(r"Numerics fingerprint: \S+", server.log())


def test_threads_chunks_and_blocks_do_not_change_the_answer(serve, cold):
    server = serve("--threads", 2, "--block-size", "064", "--max-num-batched-tokens", 7)
    assert "threads: 2\n" in server.log()
    first, second = (server.complete(tokens(1, 120), 8, logprobs=1) for _ in range(2))
    assert cached(second) == 64
    assert first["choices"] == cold.complete(tokens(1, 120), 8, logprobs=1)["choices"]


def test_a_step_computes_no_more_than_the_batched_tokens(serve, endless_model):
    server = serve("--max-num-batched-tokens", 13 * BLOCK, model=endless_model)
    call = server.send(COMPLETIONS, GREEDY | {"prompt": tokens(1, 30000)})
    metrics = server.wait_for_metrics(lambda found: found[COMPUTED] > 0)
    call.close()
    assert (metrics[RUNNING], metrics[COMPUTED] % (13 * BLOCK)) == (1, 0)
    assert metrics[HELD] / KV_BYTES_PER_TOKEN - metrics[COMPUTED] in (0, 13 * BLOCK)
    assert metrics["kvkeep_kv_cache_unfilled_bytes"] == 0
    assert metrics["vllm:kv_cache_usage_perc"] == metrics[HELD] / (16 << 20)


def test_without_prefix_caching_nothing_hits(cold):
    assert [cached(cold.complete(tokens(9, 100), 1)) for _ in range(2)] == [0, 0]


def test_the_served_name_stays_text_in_replies_and_metrics(serve):
    name = 'a "b"\\\né'
    server = serve("--served-model-name", name)
    assert server.complete("Hi", 1, model=name)["model"] == name
    assert 'model_name="a \\"b\\"\\\\\\né"' in server.get("/metrics")[1]


@pytest.mark.parametrize("host", ["localhost", "::1", "[::1]"])
def test_the_host_may_be_a_name_or_an_ipv6_address(serve, host):
    if ":" in host:
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("this machine has no IPv6 loopback")
    server = serve("--host", host)
    assert [model.id for model in server.client().models.list()] == ["test"]


def test_completions_need_no_environment_and_no_python(serve):
    server = serve(env={"KVKEEP_PYTHON": "/absent/python"})
    assert server.complete("Hi", 3)["usage"]["completion_tokens"] == 3
    assert "/absent/python" in server.refusal(CHAT, {"messages": user("Hi")}, 503)["message"]
