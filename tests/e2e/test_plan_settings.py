"""Each command that `kvkeep plan` prints gives the plan, or says what it cannot."""

import json

import pytest
from harness import LLAMA, Daemon, run, wait_for
from plan_commands import Planned

GIB = 1 << 30
FOUR_H100 = ["--gpu", "H100", "--gpus", 4, "--context", 8192]
TIERS = ["--ram-cache", "400GiB", "--disk-cache-size", "2TiB"]
SEQUENCES = {
    "kvkeep": "--max-num-seqs",
    "vllm": "--max-num-seqs",
    "sglang": "--max-running-requests",
    "tensorrt_llm": "--max_batch_size",
}
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "vocab_size": 32000,
}


def llama(*flags):
    return Planned("llama-3.1-70b", *FOUR_H100, *flags)


def offloading(command):
    """vLLM's RAM, and the options of its one tier."""
    extra = json.loads(command["--kv-transfer-config"])["kv_connector_extra_config"]
    (tier,) = extra["secondary_tiers"]
    assert (tier.pop("type"), tier.pop("module_path")) == ("KvkeepTier", "kvkeep.vllm")
    return extra["cpu_bytes_to_use"], tier


def backend(command):
    return json.loads(command["--hicache-storage-backend-extra-config"])


@pytest.mark.parametrize("model", ["llama-3-8b", "gemma-3-27b", "llama-4-scout", "deepseek-v3"])
@pytest.mark.parametrize(
    "flags",
    [
        "--gpu H200 --gpus 8 --context 8000 --shared-prefix 1000",
        "--gpu H200 --gpus 8 --context 8000 --kv-cache-dtype int4 --block-size 128",
        "--kv-cache-memory 9GiB --context 5000 --max-num-batched-tokens 2",
    ],
)
def test_every_server_runs_the_planned_users_or_says_how_many(model, flags):
    planned = Planned(model, *flags.split())
    commands = [(planned.command(server), flag) for server, flag in SEQUENCES.items()]
    for command, flag in [*commands, (planned.nim(), "--max-num-seqs")]:
        users = int(command[flag])
        assert users == planned.json["max_users"] or (
            f" {users:,} user" in command.remarks
            # With no scales and no first block at 16 bits, all the planned users are allowed.
            and users < planned.json["max_users"]
        )


def test_a_share_of_the_card_is_printed_only_where_it_was_asked_for():
    assert llama().command("vllm")["--gpu-memory-utilization"] is None
    assert llama().nim()["--gpu-memory-utilization"] is None
    given = Planned("llama-3-8b", "--gpu-memory-utilization", 0.8125)
    assert given.command("vllm")["--gpu-memory-utilization"] == "0.8125"
    assert given.command("sglang")["--mem-fraction-static"] == "0.8125"

    cards = ["--gpu-memory", "80GiB", "--gpus", 4, "--weights", "140GiB", "--headroom", 0.1]
    planned = Planned("llama-3-70b", "--context", 4096, *cards, "--ram-cache", "64GiB")
    assert planned.settings["vllm"][0] == (
        "vllm serve meta-llama/Meta-Llama-3-70B-Instruct --tensor-parallel-size 4 "
        "--max-model-len 4096 --enable-prefix-caching --gpu-memory-utilization 0.944 "
        "--max-num-seqs 129 --kv-offloading-size 64 --kv-offloading-backend native"
    )
    assert "keep 129 users, not the plan's 180" in planned.command("vllm").remarks
    assert "free_gpu_memory_fraction: 0.900" in planned.settings["tensorrt_llm"][0]


def test_weights_are_converted_or_another_checkpoint_is_asked_for():
    fp8 = llama("--weight-dtype", "fp8")
    assert fp8.command("vllm")["--quantization"] == "fp8_per_tensor"
    assert fp8.command("sglang")["--quantization"] == "fp8"
    assert fp8.command("tensorrt_llm").words[1] == "CHECKPOINT"
    assert "a profile in fp8" in fp8.nim().remarks
    int4 = llama("--weight-dtype", "int4")
    assert int4.command("vllm")["serve"] == int4.command("sglang")["--model-path"] == "CHECKPOINT"
    assert "this model in int4" in int4.command("vllm").remarks
    assert int4.command("kvkeep")["serve"].endswith("-Instruct:Q4_K_M")
    assert "not the 37.3 GiB of --weights" in llama("--weights", "40GB").command("vllm").remarks


def test_fp32_weights_make_the_kv_twice_as_large():
    planned = Planned("llama-3-8b", "--kv-cache-memory", "10GiB", "--weight-dtype", "fp32")
    vllm = planned.command("vllm")
    assert (planned.json["max_users"], vllm["--max-num-seqs"]) == (10, "5")
    assert vllm["--dtype"] == "float32"


@pytest.mark.parametrize(("dtype", "model"), [("fp8", "DeepSeek-V3"), ("bf16", "CHECKPOINT")])
def test_a_quantised_checkpoint_is_served_only_as_it_is(dtype, model):
    vllm = Planned("deepseek-v3", "--weight-dtype", dtype).command("vllm")
    assert vllm["serve"].endswith(model)
    assert vllm["--quantization"] is vllm["--dtype"] is None


def test_a_server_is_not_given_a_format_that_it_cannot_load():
    gguf = Planned(LLAMA)
    assert gguf.command("vllm")["serve"] == "CHECKPOINT"
    assert gguf.command("sglang")["--model-path"] == gguf.command("kvkeep")["serve"] == str(LLAMA)
    assert Planned("mixtral-8x7b").command("kvkeep")["serve"] == "GGUF"
    assert Planned("gpt-oss-20b").command("kvkeep")["serve"] == "openai/gpt-oss-20b"


@pytest.mark.parametrize(
    ("asked", "vllm", "sglang"),
    [
        ("BF16", None, None),
        ("fp8", "fp8", "fp8_e4m3"),
        ("int8", "int8_per_token_head", "fp8_e4m3"),
        ("int4_per_token_head", "int4_per_token_head", "fp8_e4m3"),
        ("int8/int4", "int8_per_token_head", "fp8_e4m3"),
        ("bfloat16/int8", None, None),
    ],
)
def test_kv_types_have_each_servers_name(asked, vllm, sglang):
    planned = llama("--kv-cache-dtype", asked)
    assert planned.command("vllm")["--kv-cache-dtype"] == planned.nim()["--kv-cache-dtype"] == vllm
    assert planned.command("sglang")["--kv-cache-dtype"] == sglang
    assert ("It has no" in planned.command("vllm").remarks) == ("/" in asked)
    assert ("It has no" in planned.command("sglang").remarks) == ("int" in asked)


def test_a_latent_has_no_integer_type():
    vllm = Planned("deepseek-v3", "--kv-cache-dtype", "int8").command("vllm")
    assert vllm["--kv-cache-dtype"] == "fp8"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bits_are_named_where_the_checkpoint_would_choose_fp8(tmp_path, dtype):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"torch_dtype": dtype}))
    assert Planned(tmp_path).command("vllm")["--kv-cache-dtype"] is None
    side = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(side))
    vllm = Planned(tmp_path).command("vllm")
    assert vllm["--kv-cache-dtype"] == vllm["--dtype"] == dtype


def test_a_pool_blocks_and_steps_reach_every_server():
    flags = ["--kv-cache-memory", "10GiB", "--block-size", 16, "--max-num-batched-tokens", 500]
    planned = Planned("llama-3-8b", *flags, "--admission-watermark", 0.5)
    for vllm in (planned.command("vllm"), planned.nim()):
        assert vllm["--kv-cache-memory-bytes"] == str(10 * GIB)
        assert (vllm["--block-size"], vllm["--max-num-batched-tokens"]) == ("16", "500")
        assert "kvkeep gate --admission-watermark 0.5" in vllm.remarks
    sglang = planned.command("sglang")
    assert (sglang["--max-total-tokens"], sglang["--page-size"]) == ("81920", "16")
    assert sglang["--chunked-prefill-size"] == "512"
    assert "max_tokens: 81920, tokens_per_block: 16" in planned.settings["tensorrt_llm"][0]
    assert llama().command("vllm")["--block-size"] is None


def test_no_server_is_given_what_would_stop_its_start():
    exact = Planned("llama-3-8b", "--kv-cache-memory", "1GiB").command("vllm")
    assert int(exact["--kv-cache-memory-bytes"]) == GIB + 64 * 131_072
    long = Planned("llama-3-8b", "--context", 9000)
    assert long.command("vllm")["--max-model-len"] == "8192"
    assert "the model's longest" in long.command("sglang").remarks
    small = Planned("llama-3-8b", "--max-num-batched-tokens", 32).command("vllm")
    assert small["--max-num-seqs"] == "32"


def test_users_that_do_not_fit_get_the_settings_for_what_they_take():
    vllm = Planned("llama-3.1-70b", "--gpu", "H100").command("vllm")
    assert vllm["--tensor-parallel-size"] == "4"
    assert "the plan for 4 x H100" in vllm.remarks
    vllm = llama("--users", 64).command("vllm")
    assert (vllm["--tensor-parallel-size"], vllm["--max-num-seqs"]) == ("4", "32")
    assert "Start 2 of these" in vllm.remarks
    pool = Planned("llama-3-8b", "--kv-cache-memory", "1GiB", "--users", 3, "--context", 5000)
    assert pool.command("vllm")["--max-num-seqs"] == "3"
    hopeless = Planned("llama-3.1-70b", "--gpu-memory", "1GiB")
    assert not any(hopeless.command(server).words for server in hopeless.settings)


def test_one_replica_opens_the_folder_and_keeps_the_ram_itself():
    planned = llama(*TIERS)
    folder = {"disk_cache": "kv-cache", "disk_cache_size": "2TiB"}
    assert not planned.command("store").words
    assert offloading(planned.command("vllm")) == (400 * GIB, folder)
    assert folder.items() <= backend(planned.command("sglang")).items()
    assert planned.command("sglang")["--hicache-size"] == "107"
    assert "no disk cache" in planned.command("tensorrt_llm").remarks

    docker = planned.command("nim", "nim_container")
    assert f"HERE/kv-cache:{offloading(planned.nim())[1]['disk_cache']}" in docker.every("-v")
    for name in ("PYTHONPATH", "XDG_STATE_HOME"):
        inside = next(word for word in docker.every("-e") if word.startswith(name)).split("=")[1]
        assert inside in [mount.split(":")[1] for mount in docker.every("-v")]
    assert docker["--shm-size"] == "416g"


@pytest.mark.parametrize("context", [1024, 131_072])
def test_restores_have_room_to_pass_through_vllms_ram(context):
    planned = Planned("llama-3.1-70b", *FOUR_H100[:4], "--context", context, *TIERS[2:])
    ram_bytes, _ = offloading(planned.command("vllm"))
    assert 2 * planned.json["bytes_per_user"] <= ram_bytes < planned.json["kv_cache_bytes"]


@pytest.mark.parametrize(("cards", "ram", "disk"), [(8, "400GiB", "2TiB"), (16, "200GiB", "1TiB")])
def test_replicas_on_a_host_share_a_daemon(cards, ram, disk):
    hardware = ["--gpu", "H100", "--gpus", cards, "--tensor-parallel-size", 4]
    planned = Planned("llama-3.1-70b", *hardware, *TIERS)
    store = planned.command("store")
    assert (store["--ram-cache"], store["--disk-cache-size"]) == (ram, disk)
    socket = store["--socket"]
    assert offloading(planned.command("vllm"))[1] == {"socket": socket}
    assert backend(planned.command("sglang"))["socket"] == socket
    serve = planned.command("kvkeep")
    assert (serve["--store-socket"], serve["--disk-cache"]) == (socket, None)
    assert offloading(planned.nim())[1] == {"socket": "/kvkeep/run/store.sock"}
    assert "HERE/kv-store:/kvkeep/run" in planned.command("nim", "nim_container").every("-v")


def test_the_printed_daemon_and_servers_run_and_share_blocks(serve, tmp_path):
    socket = tmp_path / "store.sock"
    tiers = ["--ram-cache", "16MiB", "--disk-cache-size", "64MiB", "--store-socket", socket]
    planned = Planned(LLAMA, "--context", 208, *tiers)
    flags = planned.command("kvkeep").words[3:]
    with Daemon(*planned.command("store").words[3:]):
        first, second = serve(*flags), serve(*flags, "--cache-timeout", "30s")
        prompts = iter(range(10, 250))

        def second_hits():
            prompt = [next(prompts)] * 100
            first.complete(prompt, 1)
            usage = second.complete(prompt, 1)["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"] > 0

        wait_for(second_hits)  # Writes are in the background, so the first try may be early.


def test_vllm_gets_no_store_across_hosts():
    vllm = Planned("deepseek-v3", "--gpu", "H100", "--gpus", 16, *TIERS).command("vllm")
    assert vllm["--kv-transfer-config"] is None
    assert "takes no store" in vllm.remarks


def test_paths_stay_text():
    name = """-it's "$(exit 1)" `exit 1` \\ é!"""
    planned = llama(*TIERS, f"--disk-cache={name}")
    assert offloading(planned.command("vllm"))[1]["disk_cache"] == name
    assert backend(planned.command("sglang"))["disk_cache"] == name
    assert planned.command("kvkeep")["--disk-cache"] == f"./{name}"
    assert f"HERE/{name}:/kvkeep/cache" in planned.command("nim", "nim_container").every("-v")
    planned = llama(*TIERS, f"--store-socket={name}/{name}")
    assert planned.command("store")["--socket"] == f"./{name}/{name}"
    assert offloading(planned.nim())[1] == {"socket": f"/kvkeep/run/{name}"}
    assert "needs --disk-cache-size" in run("plan", LLAMA, "--disk-cache", "folder").stderr
