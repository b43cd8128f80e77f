"""Models with recurrent layers under kvkeep.transformers, against transformers' own cache."""

from types import SimpleNamespace

import pytest
import torch
from test_transformers import GREEDY, PROMPT, assert_same, given, make

import kvkeep
from kvkeep import errors
from kvkeep.transformers import ModelCache

RECURRENT_FIRST = {"layer_types": ["linear_attention", "full_attention"]}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 16}
DELTA = {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mlp_only_layers": [0, 1],
}
HYBRIDS = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 8, "chunk_size": 16},
    "qwen3_next": RECURRENT_FIRST | DELTA,
    "granitemoehybrid": RECURRENT_FIRST | MAMBA | {"num_local_experts": 0},
    "nemotron_h": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "mlp", "full_attention"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 8,
        "chunk_size": 16,
    },
    "falcon_h1": MAMBA | {"mamba_d_ssm": 128},  # Each layer is of both kinds.
}


def hybrid(kind="qwen3_next"):
    return make(kind, **HYBRIDS[kind])


def reused(cache, model, prompt, **options):
    """The tokens that a call reuses. Its answer must be that of transformers' own cache."""
    before = cache.pool.stats().prefix_cache_hits
    assert_same(cache.generate(prompt, **GREEDY, **options), model.generate(prompt, **GREEDY))
    return cache.pool.stats().prefix_cache_hits - before


@pytest.mark.parametrize("kind", HYBRIDS)
def test_a_hit_at_a_checkpoint_gives_the_models_own_answer(kind):
    model = hybrid(kind)
    expected = model.generate(PROMPT, **GREEDY)
    cache = ModelCache(model)
    cold, warm = (cache.generate(PROMPT, **GREEDY) for _ in range(2))
    assert_same(cold, expected)
    assert all(map(torch.equal, warm.logits, cold.logits))
    stats = cache.pool.stats()
    assert (stats.prefix_cache_hits, stats.computed_tokens) == (64, (70 + 7) + (6 + 7))
    assert stats.held_bytes == 0 < stats.checkpoint_bytes


def test_a_chat_goes_on_from_its_reply_and_another_from_the_system_prompt(tmp_path):
    model = hybrid()
    tiers = kvkeep.Tiers(disk_directory=tmp_path / "kv", disk_bytes="16MiB", timeout_seconds=20)
    with ModelCache(model, tiers=tiers) as cache:
        reply = cache.generate(PROMPT, max_new_tokens=14, resume_points=[35])
    with ModelCache(model, tiers=tiers) as cache:
        assert reused(cache, model, torch.cat([reply, PROMPT[:, :9]], 1)) == 80
        assert reused(cache, model, torch.cat([PROMPT[:, :35], PROMPT[:, :9]], 1)) == 32
        assert reused(cache, model, PROMPT, tenant="other") == 0


@pytest.mark.parametrize("kind", ["mamba2", "qwen3_next"])
def test_each_row_of_a_padded_batch_answers_as_it_would_alone(kind):
    model = hybrid(kind)
    cache = ModelCache(model)
    cache.generate(PROMPT, max_new_tokens=1)
    prompts = [PROMPT, PROMPT[:, 20:60], PROMPT[:, 5:6]]
    rows = torch.cat([torch.nn.functional.pad(one, (70 - one.shape[1], 0)) for one in prompts])
    inputs = {"input_ids": rows, "attention_mask": (rows != 0).long()}
    batch = cache.batch()
    actual = torch.stack(model.generate(**inputs, **GREEDY, **given(model, batch)).logits, 1)
    expected = [torch.stack(model.generate(one, **GREEDY).logits, 1) for one in prompts]
    torch.testing.assert_close(actual, torch.cat(expected), atol=0.02, rtol=0)
    assert batch.cached_tokens == [64, 0, 0]
    with torch.no_grad(), pytest.raises(errors.UnsupportedError, match="cannot have padding"):
        model(**inputs, **given(model, cache.batch()))


@pytest.mark.parametrize(
    "mode",
    [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 24}],
    ids=lambda mode: next(iter(mode)),
)
def test_other_ways_to_generate_with_state(mode):
    model = hybrid()
    prompt = torch.cat([PROMPT[:, :20], torch.arange(1, 200)[None]], 1)
    expected = model.generate(prompt, max_new_tokens=6, num_beams=mode.get("num_beams", 1))
    cache = ModelCache(model)
    for _ in ("cold", "warm"):
        assert cache.generate(prompt, max_new_tokens=6, **mode).equal(expected)
    assert cache.pool.stats().prefix_cache_hits > 0


def test_quantised_kv_applies_to_the_attention_layers():
    model = make("qwen3_next", **HYBRIDS["qwen3_next"], head_dim=32)
    tokenizer = SimpleNamespace(encode=lambda text: [byte % 200 for byte in text.encode()[:100]])
    cache, exact = ModelCache(model, tokenizer, kv_cache_dtype="int8"), ModelCache(model)
    actual, expected = (one.generate(PROMPT, **GREEDY).logits[0] for one in (cache, model))
    assert (actual - expected).norm() < 0.1 * expected.norm()
    assert cache.pool.layout.bytes_per_token < exact.pool.layout.bytes_per_token
    assert cache.pool.layout.state_bytes == exact.pool.layout.state_bytes


def test_a_state_is_reused_only_for_the_weights_that_made_it():
    model = hybrid("mamba2")
    cache = ModelCache(model)
    assert [reused(cache, model, PROMPT) for _ in range(2)] == [0, 64]
    model.backbone.layers[0].mixer.in_proj.weight.data.mul_(2)
    assert reused(cache, model, PROMPT) == 0
    with pytest.raises(errors.UnsupportedError, match="no_grad"):
        model(PROMPT, **given(model, cache.batch()))
    model.to(torch.bfloat16)
    with pytest.raises(errors.InvalidArgumentError, match="another shape or dtype"):
        cache.generate(PROMPT, max_new_tokens=1)
    actual, expected = (
        one.generate(PROMPT, **GREEDY).logits[0] for one in (ModelCache(model), model)
    )
    assert (actual - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("mamba", {}, "lose their state"),
        ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}, "lose their"),
        ("recurrent_gemma", {"num_hidden_layers": 3}, "state outside the cache"),
        ("minimax", {}, "usual cache"),
    ],
)
def test_a_model_that_cannot_go_on_from_a_stored_state_is_refused(kind, settings, message):
    with pytest.raises(errors.UnsupportedError, match=message):
        ModelCache(make(kind, **settings))
