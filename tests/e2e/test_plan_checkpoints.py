"""`kvkeep plan` on quantised checkpoints, and on families with layouts of their own."""

import json
import struct
import subprocess

import pytest
from harness import run

INDEX = "model.safetensors.index.json"


@pytest.fixture
def plan(tmp_path):
    """Plans a folder with this config, and with `files` beside it."""

    def planned(config, *flags, files=None):
        for name, content in {"config.json": config, **(files or {})}.items():
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            (tmp_path / name).write_bytes(data)
        result = run("plan", tmp_path, "--json", *flags)
        assert (result.returncode, result.stderr) == (0, "")
        report = json.loads(result.stdout)
        return report | {"notes": " ".join(report["notes"])}

    return planned


def model(model_type, layers, width, heads, vocabulary, **rest):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "vocab_size": vocabulary,
        **rest,
    }


def experts(count, chosen, size, **rest):
    return dict(num_experts=count, num_experts_per_tok=chosen, moe_intermediate_size=size, **rest)


SMALL = model("llama", 2, 256, 4, 1024, num_key_value_heads=2, intermediate_size=512)
SMALL_MOE = SMALL | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
# The parameters of SMALL, and the outputs and inputs of its layers' matrices.
ATTENTION, MLP, EMBEDDING, NORMS = 2 * 256 * 768, 2 * 3 * 256 * 512, 1024 * 256, 5 * 256
OUTPUTS, INPUTS = 2 * (768 + 1280), 2 * (1024 + 1024)
NVFP4 = {"num_bits": 4, "type": "float", "group_size": 16}
FP8 = {"num_bits": 8, "type": "float"}
FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
BLOCK_BITS = 8 + 32 / 128**2


def weighs(attention=16, mlp=16, head=16, embedding=16, more=0):
    """SMALL, at these bits a weight. The margin is for one scale of each matrix."""
    bits = ATTENTION * attention + MLP * mlp + EMBEDDING * (head + embedding) + NORMS * 16
    return pytest.approx(bits / 8 + more, abs=14 * 4)


def groups(*pairs, method="compressed-tensors", ignore=("lm_head",), **rest):
    listed = {f"group_{i}": {"targets": t, "weights": w} for i, (t, w) in enumerate(pairs)}
    return {"quant_method": method, "config_groups": listed, "ignore": list(ignore), **rest}


def linears(**weights):
    return groups((["Linear"], weights))


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
GROUPED = 4 + (16 + 4) / 128
METHODS = {
    "fp8 blocks": (FP8_BLOCKS, weighs(BLOCK_BITS, BLOCK_BITS)),
    "fp8 skipping": (FP8_BLOCKS | {"ignored_layers": ["self_attn"]}, weighs(16, BLOCK_BITS)),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, weighs(8, 8, more=4 * OUTPUTS)),
    "mxfp8": ({"quant_method": "mxfp8"}, weighs(8.25, 8.25)),
    "modelopt": ({"quant_algo": "NVFP4", "ignore": ["*.self_attn.*"]}, weighs(16, 4.5)),
    "modelopt awq": ({"quant_algo": "W4A16_AWQ", "group_size": 64}, weighs(4.25, 4.25)),
    "modelopt kv only": ({"quant_algo": None, "kv_cache_quant_algo": "FP8"}, weighs()),
    "modelopt mixed": (
        {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {
                "model.layers.0.mlp": {"quant_algo": "FP8"},
                "model.layers.1.mlp": {"quant_algo": "NVFP4"},
                "lm_head": {"quant_algo": "W4A16_NVFP4", "group_size": 32},
            },
        },
        weighs(16, (8 + 4.5) / 2, head=4.25),
    ),
    "nvfp4": (linears(**NVFP4), weighs(4.5, 4.5)),
    "mxfp4": (linears(**NVFP4 | {"group_size": 32}), weighs(4.25, 4.25)),
    "channels": (linears(**FP8, strategy="channel"), weighs(8, 8, more=2 * OUTPUTS)),
    "blocks": (linears(**FP8, block_structure=[16, 16]), weighs(8.0625, 8.0625)),
    "w4a16": (linears(num_bits=4, group_size=32, symmetric=False), weighs(4.625, 4.625)),
    "head too": (groups((["Linear"], NVFP4), ignore=[]), weighs(4.5, 4.5, head=4.5)),
    "two groups": (groups((["Linear"], NVFP4), ([r"re:.*\.[qkvo]_proj$"], FP8)), weighs(8, 4.5)),
    "awq": ({"quant_method": "AWQ", "bits": 4, "group_size": 32}, weighs(4.625, 4.625)),
    "gptq": (GPTQ | {"lm_head": True}, weighs(*[GROUPED] * 3, more=4 * (INPUTS + 256))),
    "gptq dynamic": (
        GPTQ | {"dynamic": {"-:.*attn.*": {}, r"+:.*\.mlp": {"bits": 8}}},
        weighs(16, 8 + (16 + 8) / 128, more=4 * INPUTS / 2),
    ),
    "auto-round": (
        {"quant_method": "auto-round", "bits": 4, "extra_config": {"mlp": {"bits": 16}}},
        weighs(GROUPED, 16),
    ),
    "bnb 4": ({"quant_method": "bitsandbytes", "load_in_4bit": True}, weighs(4.5, 4.5)),
    "bnb double": (
        {"load_in_4bit": True, "bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["mlp"]},
        weighs(4 + 8.125 / 64, 16),
    ),
    "bnb 8": ({"load_in_8bit": True}, weighs(8, 8, more=4 * OUTPUTS)),
    "quark": (
        {
            "quant_method": "quark",
            "global_quant_config": {"weight": {"dtype": "fp4", "group_size": 32}},
            "layer_quant_config": {"*self_attn*": {"weight": {"dtype": "fp8_e4m3"}}},
        },
        weighs(8, 4.25),
    ),
    "mlx": ({"bits": 4, "group_size": 64}, weighs(4.5, 4.5, 4.5, 4.5)),
}


@pytest.mark.parametrize("method", METHODS)
def test_each_matrix_is_weighed_in_its_format_with_its_scales(plan, method):
    settings, expected = METHODS[method]
    report = plan(SMALL | {"quantization_config": settings})
    assert report["weight_bytes"] == expected
    assert "counted from the config" in report["notes"]
    assert "may be off" not in report["notes"]


def test_the_quantisation_is_found_wherever_it_is_stated(plan, tmp_path):
    assert plan(SMALL)["weight_bytes"] == weighs()
    settings = linears(**NVFP4)
    for config in (
        {"text_config": SMALL | {"quantization_config": settings}},
        {"text_config": SMALL, "quantization_config": settings},
        SMALL | {"compression_config": settings},
    ):
        assert plan(config)["weight_bytes"] == weighs(4.5, 4.5)
    awq = {"quant_config.json": {"w_bit": 4, "q_group_size": 128, "zero_point": True}}
    assert plan(SMALL, files=awq)["weight_bytes"] == weighs(GROUPED, GROUPED)

    modelopt = json.dumps({"quantization": {"quant_algo": "FP8"}}, indent=1).replace("\n", "\r\n")
    report = plan(SMALL, files={"hf_quant_config.json": modelopt.encode("utf-8-sig")})
    assert report["weight_bytes"] == weighs(8, 8)
    assert "lists no excluded modules" in report["notes"]
    assert plan(SMALL | {"quantization_config": settings})["weight_bytes"] == weighs(4.5, 4.5)
    side_file = tmp_path / "hf_quant_config.json"
    assert "would overwrite" in run("plan", tmp_path, "--html", side_file).stderr
    side_file.write_text("{")
    assert "hf_quant_config.json" in run("plan", tmp_path).stderr


def test_experts_are_weighed_apart_and_one_by_one(plan):
    def bytes_of(settings, **rest):
        return plan(SMALL_MOE | {"quantization_config": settings, **rest})["weight_bytes"]

    routers = 2 * 4 * 256 * 2
    assert bytes_of({"quant_method": "mxfp4"}) == weighs(16, 4 * 4.25, more=routers)
    assert bytes_of(FP8_BLOCKS, expert_dtype="fp4") == weighs(BLOCK_BITS, 4 * 4.25, more=routers)
    third = [f"model.layers.{i}.block_sparse_moe.experts.2.w{j}" for i in (0, 1) for j in (1, 2, 3)]
    one_left = groups((["Linear"], NVFP4), ignore=["lm_head", *third])
    assert bytes_of(one_left) == weighs(4.5, 3 * 4.5 + 16, more=routers)
    from_fp8 = FP8_BLOCKS | {"quant_algo": "NVFP4", "ignore": ["*attn*"]}
    assert bytes_of(from_fp8) == weighs(BLOCK_BITS, 4 * 4.5, more=routers)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "new"}, '"new"'),
        ({"quant_algo": "W1A1"}, '"w1a1"'),
        (groups((["re:(a"], FP8)), '"re:(a"'),
        (linears(num_bits="four"), "num_bits"),
    ],
)
def test_a_quantisation_that_cannot_be_weighed_is_named(plan, tmp_path, settings, cause):
    report = plan(SMALL | {"quantization_config": settings})
    assert report["weight_bytes"] is None
    assert cause in report["notes"]
    assert cause in run("plan", tmp_path, "--gpu", "H100").stderr


def test_what_is_assumed_has_a_note(plan):
    config = SMALL | {"quantization_config": FP8_BLOCKS | {"ignored_layers": ["mlp.fc9", "mtp"]}}
    assert '1 in all, such as "mlp.fc9"' in plan(config)["notes"]
    assert "mlp.fc9" not in plan(config, "--weights", "1GB")["notes"]
    assert "scales" in plan(SMALL, "--weight-dtype", "int4")["notes"]
    assert (
        "not known"
        in plan(SMALL | {"model_type": "gemma3n_text", "num_kv_shared_layers": 0})["notes"]
    )

    config = SMALL | {"quantization_config": groups((["Linear"], FP8), kv_cache_scheme=FP8)}
    assert "calibrated for fp8 KV" in plan(config)["notes"]
    assert "calibrated" not in plan(config, "--kv-cache-dtype", "fp8")["notes"]


def qwen35(layers, width, heads, value_heads, size):
    sizes = experts(256, 8, size, shared_expert_intermediate_size=size)
    text = model("qwen3_5_moe_text", layers, width, heads, 248_320, **sizes)
    return {"text_config": text | {"linear_num_value_heads": value_heads}}


def in_each_layer(layers, *parts):
    return [f"model.language_model.layers.{i}.{part}" for i in range(layers) for part in parts]


def test_qwen35_122b_in_nvfp4_keeps_what_it_ignores_at_16_bits(plan):
    ignore = ["lm_head", *in_each_layer(48, "linear_attn*", "self_attn*", "mlp.shared_expert*")]
    settings = groups((["Linear"], NVFP4), method="modelopt", ignore=ignore, quant_algo="NVFP4")
    config = qwen35(48, 3072, 32, 64, 1024) | {"quantization_config": settings}
    report = plan(config, "--gpu", "H100", "--context", 32_768)
    assert round(report["weight_bytes"] / 1e9, 1) == 77.5
    assert report["max_users"] == 0


def test_qwen36_35b_has_two_groups(plan):
    linear = [f"linear_attn.{name}" for name in ("in_proj_qkv", "in_proj_z", "out_proj")]
    settings = groups(
        (in_each_layer(40, "self_attn", *linear), FP8),
        (["lm_head", *in_each_layer(40, "mlp.experts", "mlp.shared_expert")], NVFP4),
        method="modelopt",
        ignore=[],
    )
    report = plan(qwen35(40, 2048, 16, 32, 512) | {"quantization_config": settings})
    assert round(report["weight_bytes"] / 1e9, 1) == 20.8


def test_llama_70b_in_fp8_says_so_only_beside_its_config(plan):
    config = model("llama", 80, 8192, 64, 128_256, num_key_value_heads=8, intermediate_size=28_672)
    files = {"hf_quant_config.json": {"quantization": {"quant_algo": "FP8"}}}
    assert round(plan(config, files=files)["weight_bytes"] / 1e9, 1) == 72.7


def index(total_size, *shards):
    weight_map = {f"tensor.{i}": shard for i, shard in enumerate(shards)}
    return {INDEX: {"metadata": {"total_size": total_size}, "weight_map": weight_map}}


def header(name, dtype, size):
    text = json.dumps({"__metadata__": {}, name: {"dtype": dtype, "data_offsets": [8, 8 + size]}})
    return struct.pack("<Q", len(text)) + text.encode()


def test_a_checkpoint_at_hand_is_weighed(plan):
    report = plan(SMALL, files=index(5_000_000, "a", "b"))
    assert report["weight_bytes"] == 5_000_000
    assert INDEX in report["notes"]
    assert plan(SMALL | {"model_type": "new"}, "--gpu", "H100")["weight_bytes"] == 5_000_000
    assert plan(SMALL, "--weights", "1GB")["weight_bytes"] == 10**9
    assert plan(SMALL, "--weight-dtype", "fp8")["weight_bytes"] == report["parameters"]

    shards = {"a": header("a.weight", "F32", 6000), "b": b"version https://git-lfs"}
    assert plan(SMALL, files=shards)["weight_bytes"] == 5_000_000
    shards = {"b": header("a.weight_scale", "F32", 400)}
    assert plan(SMALL, files=shards)["weight_bytes"] == 3000 + 400
    shards = {"model.safetensors": header("a.weight", "U8", 7000)}
    assert plan(SMALL, files=shards)["weight_bytes"] == 7000


def test_an_index_is_not_taken_for_what_a_server_would_not_load(plan):
    parameters = plan(SMALL)["parameters"]
    assert plan(SMALL, files=index(4 * parameters + 2))["weight_bytes"] == 2 * parameters + 1
    for files in (index(2 * parameters), index(0), {INDEX: b"version https://git-lfs"}):
        report = plan(SMALL | {"quantization_config": linears(**NVFP4)}, files=files)
        assert report["weight_bytes"] == weighs(4.5, 4.5)
        assert f"{INDEX} is not used" in report["notes"]


def latent(q_rank, plain, values):
    return {"q_lora_rank": q_rank, "qk_nope_head_dim": plain, "v_head_dim": values}


DEEPSEEK_MOE = experts(256, 8, 2048, n_shared_experts=1, first_k_dense_replace=3)
V32 = model("deepseek_v32", 61, 7168, 128, 129_280, intermediate_size=18_432, **DEEPSEEK_MOE)
V32 |= latent(1536, 128, 128)
GLM5 = model("glm_moe_dsa", 78, 6144, 64, 154_880, intermediate_size=12_288, **DEEPSEEK_MOE)
GLM5 |= latent(2048, 192, 256)
V4 = model("deepseek_v4", 43, 4096, 64, 129_280, **experts(256, 6, 2048, n_shared_experts=1))
V4 |= {"q_lora_rank": 1024, "o_groups": 8, "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0]}
KIMI = model("kimi_linear", 27, 2304, 32, 163_840, intermediate_size=9216, **latent(None, 128, 128))
KIMI |= experts(256, 8, 1024, num_shared_experts=1)
KIMI |= {"linear_attn_config": {"full_attn_layers": [*range(4, 27, 4), 27]}}
M3 = model("minimax_m3", 60, 6144, 64, 200_064, **experts(128, 4, 3072, n_shared_experts=1))
M3 |= {"dense_intermediate_size": 12_288, "moe_layer_freq": [0] * 3 + [1] * 57}
M3["sparse_attention_config"] = {
    "sparse_attention_freq": M3["moe_layer_freq"],
    "sparse_index_dim": 128,
    "sparse_num_index_heads": 4,
}
MIMO = model("mimo_v2_flash", 48, 4096, 64, 152_576, intermediate_size=16_384, sliding_window=128)
MIMO |= experts(256, 8, 2048, hybrid_layer_pattern=[0, 1, 1, 1, 1, 0] + [1, 1, 1, 1, 1, 0] * 7)
STEP = model("step3p5", 45, 4096, 64, 128_896, intermediate_size=11_264, sliding_window=512)
STEP |= experts(288, 8, 1280, share_expert_dim=1280, num_nextn_predict_layers=3)
STEP["layer_types"] = ["full_attention", *["sliding_attention"] * 3] * 12
STEP["attention_other_setting"] = {"num_attention_heads": 96}
GEMMA4 = model("gemma4_text", 30, 2816, 16, 262_144, intermediate_size=2112, num_key_value_heads=8)
GEMMA4 |= experts(128, 8, 704, enable_moe_block=True, hidden_size_per_layer_input=0)
GEMMA4 |= {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
NANO = model("nemotron_h", 52, 2688, 32, 131_072, num_key_value_heads=2, **experts(128, 6, 1856))
NANO |= {"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "conv_kernel": 4}
NANO |= {"n_groups": 8, "n_shared_experts": 2, "hybrid_override_pattern": "ME" * 23 + "*" * 6}
# A config; the billions of parameters in its name or on its card; the 16-bit values of a token, and
# of one past the window.
FAMILIES = {
    "DeepSeek-V3.2": (V32, 671, 85_888 // 2, 85_888 // 2),
    "GLM-5": (GLM5, 744, 109_824 // 2, 109_824 // 2),
    "GLM-5.2": (
        GLM5 | {"index_topk_freq": 4, "index_skip_topk_offset": 3},
        744,
        *[78 * 576 + 21 * 128] * 2,
    ),
    "DeepSeek-V4-Flash": (V4, 284, 43 * 512 + 21 * 160 + 20 * 4, 21 * 160 + 20 * 4),
    "Kimi-Linear": (KIMI, 48, 7 * 576, 7 * 576),
    "MiniMax-M3": (M3, 428, *[60 * 4 * 256 + 57 * 128] * 2),
    "MiMo-V2-Flash": (MIMO, 309, (9 * 4 + 39 * 8) * 320, 9 * 4 * 320),
    "Step-3.5-Flash": (STEP, 196, 45 * 8 * 256, 12 * 8 * 256),
    "Gemma-4-26B": (GEMMA4, 25.2, 25 * 8 * 512 + 5 * 2 * 1024, 5 * 2 * 1024),
    "Nemotron-3-Nano": (NANO, 31.6, 6 * 2 * 256, 6 * 2 * 256),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_has_its_published_size_and_its_own_kv(plan, name):
    config, billions, values, values_past_window = FAMILIES[name]
    report = plan(config, "--gpu", "H200", "--gpus", 8)
    assert report["parameters"] / 1e9 == pytest.approx(billions, rel=0.025)
    assert report["bytes_per_token"] == 2 * values
    assert report["bytes_per_token_past_window"] == 2 * values_past_window


def test_every_card_holds_the_index_keys_and_a_compressors_state(plan):
    assert plan(M3, "--gpus", 4)["bytes_per_token_per_gpu"] == 2 * (60 * 256 + 57 * 128)
    assert plan(KIMI)["state_bytes_per_user"] == 20 * 4 * (3 * 4096 * 3 + 4096 * 128)
    assert plan(V4)["state_bytes_per_user"] == 4 * (21 * 8 * 4 * (512 + 128) + 20 * 128 * 2 * 512)
    cards = ["--gpu", "H100", "--weights", 0, "--context", 256]
    assert plan(V4, *cards, "--gpus", 4)["max_users"] == plan(V4, *cards)["max_users"]


def test_a_searched_model_has_layers_of_many_shapes(plan):
    blocks = [
        {"attention": {"n_heads_in_group": 4}, "ffn": {"ffn_mult": 2.0}},
        {"attention": {"no_op": True}, "ffn": {"ffn_mult": 0.5}},
    ]
    report = plan(model("nemotron-nas", 2, 256, 4, 1024, block_configs=blocks))
    assert report["bytes_per_token"] == 2 * 2 * 64
    assert report["parameters"] == 256 * 640 + 3 * 256 * (512 + 256) + 2 * EMBEDDING + NORMS


@pytest.mark.parametrize("before", ["", "--tool-call-parser qwen3_coder"])
def test_nims_settings_add_to_its_passthrough_arguments(plan, before):
    script = "\n".join([*plan(SMALL)["settings"]["nim"], 'printf %s "$NIM_PASSTHROUGH_ARGS"'])
    variables = {"NIM_PASSTHROUGH_ARGS": before} if before else {}
    after = subprocess.check_output(["/bin/sh", "-euc", script], env=variables, text=True)
    assert after == f"{before} --enable-prefix-caching".strip()
