"""kvkeep.transformers against transformers' own cache, on small models with random weights."""

import copy
import inspect
from types import SimpleNamespace

import pytest
import torch
import transformers

import kvkeep
from kvkeep import errors
from kvkeep.transformers import ModelCache

SIZES = {
    "vocab_size": 200,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
MIXED = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
MLA = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
# Its second layer scales queries by the length that the cache reports.
LLAMA4 = {"attention_chunk_size": 12, "no_rope_layers": [1, 0], "floor_scale": 4}
# Its last two layers reuse the first two's KV, and are given only the queries of wanted logits.
GEMMA4 = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": MIXED["layer_types"] * 2,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": 200,
    "hidden_size_per_layer_input": 8,
}
ARCHITECTURES = {
    "llama": {},
    "qwen3": {},
    "gpt2": {},
    "mistral": {"sliding_window": 12},
    "gemma2": MIXED | {"attn_logit_softcapping": 0.3, "attn_implementation": "eager"},
    "gemma3_text": MIXED,
    "gemma4_text": MIXED | GEMMA4,
    "gpt_oss": MIXED | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "llama4_text": LLAMA4 | {"moe_layers": [], "intermediate_size_mlp": 64},
    "deepseek_v3": MLA | {"v_head_dim": 16, "num_key_value_heads": 4},
}
# With this seed, no model's two likeliest tokens are within rounding of each other.
PROMPT = torch.randint(1, 200, (1, 70), generator=torch.Generator().manual_seed(1))
GREEDY = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}


def make(kind="llama", seed=0, **settings):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def given(model, batch):
    names = inspect.signature(model.forward).parameters
    return {"cache" if "cache" in names else "past_key_values": batch}


def assert_same(actual, expected):
    assert actual.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(actual.logits, expected.logits, atol=0.02, rtol=0)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_cold_and_reused_prefixes_match_and_plain_calls_do_not_change(kind):
    model = make(kind, **ARCHITECTURES[kind])
    expected = model.generate(PROMPT, **GREEDY)
    cache = ModelCache(model)
    for hits in (0, 64):
        assert_same(cache.generate(PROMPT, **GREEDY), expected)
        assert cache.pool.stats().prefix_cache_hits == hits
    assert cache.pool.stats().computed_tokens == (70 + 7) + (6 + 7)
    assert cache.pool.stats().held_bytes == 0
    assert all(map(torch.equal, model.generate(PROMPT, **GREEDY).logits, expected.logits))


@pytest.mark.parametrize("kind", ["llama", "gemma4_text"])
def test_a_padded_batch_reuses_a_different_prefix_in_each_row(kind):
    model = make(kind, **ARCHITECTURES[kind])
    cache = ModelCache(model)
    cache.generate(PROMPT, max_new_tokens=1)
    pad = torch.nn.functional.pad
    rows = torch.cat([PROMPT, pad(PROMPT[:, :40], (30, 0)), pad(PROMPT[:, 5:14], (61, 0))])
    inputs = GREEDY | {"input_ids": rows, "attention_mask": (rows != 0).long()}
    batch = cache.batch()
    assert_same(model.generate(**inputs, **given(model, batch)), model.generate(**inputs))
    assert batch.cached_tokens == [64, 32, 0]


@pytest.mark.parametrize(
    "mode",
    [
        {"num_beams": 3},
        {"do_sample": True, "num_return_sequences": 3},
        {"prompt_lookup_num_tokens": 3},
        {"prefill_chunk_size": 24},
    ],
    ids=lambda mode: next(iter(mode)),
)
def test_other_ways_to_generate(mode):
    model = make()
    cache = ModelCache(model)
    prompt = torch.cat(
        [PROMPT, torch.arange(1, 200)[None]], 1
    )  # Every token has a guess to follow.
    results = []
    for generate in (model.generate, cache.generate, cache.generate):
        torch.manual_seed(1)
        results.append(generate(prompt, max_new_tokens=8, **mode).tolist())
    assert results[0] == results[1] == results[2]
    assert cache.pool.stats().prefix_cache_hits > 0


@torch.no_grad()
def test_forward_returns_every_row_asked_for_after_a_hit_a_copy_or_a_crop():
    model = make()
    expected = model(PROMPT, output_hidden_states=True)
    cache = ModelCache(model)
    cache.generate(PROMPT, max_new_tokens=1)
    batch = cache.batch()
    start = model(PROMPT[:, :60], **given(model, batch))
    torch.testing.assert_close(start.logits, expected.logits[:, :60], atol=0.02, rtol=0)
    other = copy.deepcopy(batch)
    batch.crop(-20)
    for past, first in [(batch, 40), (other, 60)]:
        rest = model(PROMPT[:, first:], output_hidden_states=True, **given(model, past))
        torch.testing.assert_close(rest.logits, expected.logits[:, first:], atol=0.02, rtol=0)
        assert rest.hidden_states[0].equal(expected.hidden_states[0][:, first:])


def test_the_disk_serves_equal_weights_only(tmp_path):
    tiers = kvkeep.Tiers(disk_directory=tmp_path / "kv", disk_bytes="16MiB", timeout_seconds=20)
    for seed, tenant, hits in [(0, "", 0), (1, "", 0), (0, "other", 0), (0, "", 64)]:
        with ModelCache(make(seed=seed), tiers=tiers) as cache:
            cache.generate(PROMPT, max_new_tokens=1, tenant=tenant)
            assert cache.pool.stats().prefix_cache_hits == hits


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_models(dtype):
    model = make().to(dtype)
    actual, expected = (
        generate(PROMPT, **GREEDY).logits[0]
        for generate in (ModelCache(model).generate, model.generate)
    )
    assert (actual - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("kind", ["llama", "gemma4_text"])
def test_quantised_kv_calibrates_and_stays_close(kind):
    model = make(kind, **ARCHITECTURES[kind] | {"head_dim": 32})
    tokenizer = SimpleNamespace(encode=lambda text: [byte % 200 for byte in text.encode()[:300]])
    cache = ModelCache(model, tokenizer, kv_cache_dtype="int8")
    actual, expected = (one.generate(PROMPT, **GREEDY).logits[0] for one in (cache, model))
    assert (actual - expected).norm() < 0.1 * expected.norm()
    assert cache.pool.layout.bytes_per_token < ModelCache(model).pool.layout.bytes_per_token


@pytest.mark.parametrize("saved", [{"use_cache": False}, {"cache_implementation": "static"}])
def test_a_checkpoints_own_choice_of_cache_is_set_aside(saved):
    model = make()
    expected = model.generate(PROMPT, **GREEDY)
    model.generation_config.update(**saved)
    assert_same(ModelCache(model).generate(PROMPT, **GREEDY), expected)


def test_a_failed_pass_leaves_the_batch_as_it_was():
    model = make()
    cache = ModelCache(model)
    expected = cache.generate(PROMPT, max_new_tokens=4)
    batch = cache.batch()
    with pytest.raises(errors.UnsupportedError, match="no_grad"):
        model(PROMPT, logits_to_keep=1, **given(model, batch))
    first = model.generate(PROMPT, max_new_tokens=4, **given(model, batch))
    assert first.equal(expected)
    with pytest.raises(errors.UnsupportedError, match="no_grad"):
        model(PROMPT[:, :3], **given(model, batch))
    inputs = GREEDY | {"input_ids": first, "attention_mask": torch.ones_like(first)}
    assert_same(model.generate(**inputs, **given(model, batch)), model.generate(**inputs))


def test_what_could_put_wrong_blocks_in_the_cache_is_refused():
    model, other = make(), make(seed=1)
    cache = ModelCache(model)
    with pytest.raises(errors.UnsupportedError, match="inputs_embeds"):
        cache.generate(inputs_embeds=torch.zeros(1, 4, 64), max_new_tokens=1)
    with pytest.raises(errors.UnsupportedError, match="position_ids"):
        cache.generate(PROMPT, position_ids=torch.arange(5, 75)[None], max_new_tokens=1)
    for _ in ("without hooks", "with them"):
        with pytest.raises(errors.InvalidArgumentError, match="only the model"):
            other.generate(PROMPT, max_new_tokens=1, **given(other, cache.batch()))
        ModelCache(other)
    model.train()
    with pytest.raises(errors.UnsupportedError, match="training mode"):
        cache.generate(PROMPT, max_new_tokens=1)
    model.eval().set_attn_implementation("sdpa")
    with pytest.raises(errors.InvalidArgumentError, match="attention has changed"):
        cache.generate(PROMPT, max_new_tokens=1)
    assert cache.pool.stats().computed_tokens == 0


def test_a_rope_that_depends_on_length_reuses_nothing():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    cache = ModelCache(make(rope_parameters=rope))
    for _ in range(2):
        cache.generate(PROMPT, max_new_tokens=1)
    assert cache.pool.stats().prefix_cache_hits == 0


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make("bloom"), "attention interface"),
        (lambda: make().train(), "training mode"),
        (lambda: make("gemma3_text", use_bidirectional_attention=True), "logits differ"),
        # It attends to the best 16 tokens, which a shorter probe cannot tell from all of them.
        (lambda: make("doge", keep_window_size=16), "own mask"),
    ],
)
def test_a_model_that_would_answer_wrongly_is_refused(build, message):
    with pytest.raises(errors.UnsupportedError, match=message):
        ModelCache(build())
