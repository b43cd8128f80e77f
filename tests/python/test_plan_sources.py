"""A model plans the same through the Python API, by its name on a mock hub, and once converted."""

import json
import subprocess

import pytest
from mock_http import serving
from test_convert_hybrids import hybrid
from test_pull import NAME, PROGRAM, Hub, User
from tiny_hybrids import NAMES

import kvkeep
from kvkeep import errors
from kvkeep._jobs.convert.checkpoint import Checkpoint
from kvkeep._jobs.convert.families import BY_MODEL_TYPE

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "hidden_size": 256,
    "intermediate_size": 512,
    "vocab_size": 1024,
}
LINEAR_PARAMETERS = 2 * 256 * (4 * 256 + 3 * 512)
NVFP4 = {"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}


def test_a_folder_and_its_repository_are_weighed_alike(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "shard.safetensors").write_text("Not to be fetched.")
    counted = kvkeep.plan(folder)["weight_bytes"] - LINEAR_PARAMETERS * (16 - 4.5) / 8
    assert kvkeep.plan(CONFIG | {"quantization_config": NVFP4})["weight_bytes"] == counted
    hub = Hub()
    with serving(hub.respond) as endpoint:
        variables = User(tmp_path, endpoint).variables
        for name, content, expected in [
            ("hf_quant_config.json", {"quantization": NVFP4}, counted),
            ("model.safetensors.index.json", {"metadata": {"total_size": 2_000_000}}, 2_000_000),
        ]:
            (folder / name).write_text(json.dumps(content))
            hub.publish(folder)
            report = subprocess.check_output([PROGRAM, "plan", NAME, "--json"], env=variables)
            assert json.loads(report)["weight_bytes"] == expected
            assert kvkeep.plan(folder)["weight_bytes"] == expected
    assert "shard.safetensors" not in hub.downloads


def test_a_layout_has_the_index_keys_that_a_plan_counts():
    sparse = CONFIG | {"model_type": "deepseek_v32"}
    layout = kvkeep.Layout.from_model(sparse)
    assert [layer.key_dim for layer in layout.layers] == [576, 576, 128, 128]
    assert layout.bytes_per_token == kvkeep.plan(sparse)["bytes_per_token"]
    with pytest.raises(errors.KvkeepError, match="compresses its KV"):
        kvkeep.Layout.from_model(CONFIG | {"model_type": "deepseek_v4", "compress_ratios": [4, 4]})


def test_the_verdict_and_the_restore_estimate_are_in_python_too():
    def plan(**options):
        return kvkeep.plan("llama-3-8b", gpu="L4", kv_cache_dtype="bf16", **options)

    assert plan()["fits"] and plan(users=100)["verdict"].startswith("Does not fit")
    assert plan()["restore"]["sources"][-1]["beats_recompute"]
    assert not plan(disk_bandwidth="100MB")["restore"]["sources"][-1]["beats_recompute"]


def planned(model):
    command = [PROGRAM, "plan", model, "--context", "200", "--users", "3", "--json"]
    return json.loads(subprocess.check_output(command))


@pytest.mark.parametrize("name", NAMES)
def test_a_hybrid_plans_the_same_once_it_is_converted(tmp_path, name):
    folder = hybrid(name).save(tmp_path / "model")
    Checkpoint(folder).write_gguf(tmp_path / "model.gguf", "tiny", "F16")
    before, after = planned(folder), planned(tmp_path / "model.gguf")
    assert before["checkpoint_bytes"] > 0 and before["parameters"] > 0
    for field in ("layers", "bytes_per_token", "state_bytes_per_user", "total_bytes"):
        assert before[field] == after[field]


def test_the_printed_command_names_any_checkpoint_that_converts(tmp_path):
    config = CONFIG | {"layer_types": ["full_attention"] * 2, "num_key_value_heads": 4}
    for model_type in [*BY_MODEL_TYPE, "gemma"]:
        (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": model_type}))
        model = planned(tmp_path)["settings"]["kvkeep"][0].split()[2]
        assert model == (str(tmp_path) if model_type in BY_MODEL_TYPE else "GGUF")
