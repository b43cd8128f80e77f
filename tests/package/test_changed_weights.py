"""KV is reused only for the very weights that made it, however a model changes in memory."""

import copy
import dataclasses
from functools import partial

import numpy as np
import peft
import pytest
import torch
from test_transformers import GREEDY, PROMPT, given, make
from torch.testing._internal.two_tensor import TwoTensor

import kvkeep
from kvkeep import errors
from kvkeep.transformers import ModelCache


def lora(targets=("k_proj", "v_proj"), **options):
    return peft.LoraConfig(
        task_type="CAUSAL_LM", r=4, target_modules=list(targets), init_lora_weights=False, **options
    )


def with_adapters():
    model = peft.get_peft_model(make(), lora(), "en")
    model.add_adapter("de", lora())
    return model.eval()


def assert_same_start(actual, expected):
    """Later tokens may part at a near tie."""
    torch.testing.assert_close(actual.logits[0], expected.logits[0], atol=0.02, rtol=0)


def hit(cache, model, prompt=PROMPT, **options):
    """The tokens that a call reuses. Its answer must be that of transformers' own cache."""
    before = cache.pool.stats().prefix_cache_hits
    scope = {name: options.pop(name) for name in ["cache_salt"] if name in options}
    expected = model.generate(prompt, **GREEDY, **options)
    assert_same_start(cache.generate(prompt, **GREEDY, **options, **scope), expected)
    return cache.pool.stats().prefix_cache_hits - before


def disk(tmp_path):
    return kvkeep.Tiers(disk_directory=tmp_path / "kv", disk_bytes="16MiB", timeout_seconds=20)


def keys(model):
    return model.model.layers[0].self_attn.k_proj


@pytest.mark.parametrize("wrapped", [False, True])
def test_each_adapter_has_its_own_blocks(wrapped):
    if wrapped:
        model = with_adapters()
    else:
        model = make()
        for name in ("en", "de"):
            model.add_adapter(lora(), name)
    cache = ModelCache(model.eval())
    for name, hits in [("en", 0), ("de", 0), ("en", 64), ("de", 64)]:
        model.set_adapter(name)
        assert hit(cache, model) == hits


def test_adapters_that_are_not_in_use_change_nothing():
    model = make()
    cache = ModelCache(model)
    assert hit(cache, model) == 0
    model.add_adapter(lora(), "en")
    assert hit(cache, model.eval()) == 0
    model.add_adapter(lora(["v_proj", "o_proj"]), "de")
    assert hit(cache, model.eval()) == 0
    model.set_adapter("en")
    assert hit(cache, model) == 64
    model.disable_adapters()
    assert hit(cache, model) == 64
    model.enable_adapters()
    assert hit(cache, model) == 64


def test_an_adapter_that_is_disabled_scaled_joined_or_merged_is_another_model():
    model = with_adapters()
    cache = ModelCache(model)
    assert hit(cache, model) == 0
    with model.disable_adapter():
        assert hit(cache, model) == 0
    with peft.helpers.rescale_adapter_scale(model, 0.5):
        assert hit(cache, model) == 0
    model.base_model.set_adapter(["en", "de"])
    assert hit(cache, model) == 0
    model.set_adapter("en")
    assert hit(cache, model) == 64
    model.merge_adapter()
    assert [hit(cache, model) for _ in range(2)] == [0, 64]
    with model.disable_adapter():  # Its first pass takes the adapter out of the weights again.
        actual = cache.generate(PROMPT, **GREEDY)
        assert_same_start(actual, model.generate(PROMPT, **GREEDY))


def test_rows_with_adapters_of_their_own_share_nothing():
    model = with_adapters()
    cache = ModelCache(model)
    assert hit(cache, model) == 0
    for names in (["en", "de"], ["de", "__base__"]):
        assert hit(cache, model, PROMPT.repeat(2, 1), adapter_names=names) == 0
    assert hit(cache, model) == 64


def test_the_disk_tells_adapters_apart_whichever_was_active_at_the_start(tmp_path):
    for first, then, hits in [("en", "en", 0), ("de", "de", 0), ("de", "en", 64), ("en", "de", 64)]:
        model = with_adapters()
        model.set_adapter(first)
        with ModelCache(model, tiers=disk(tmp_path)) as cache:
            model.set_adapter(then)
            assert hit(cache, model) == hits


def test_an_adapter_of_virtual_tokens_is_refused():
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    with pytest.raises(errors.UnsupportedError, match="virtual tokens"):
        ModelCache(peft.get_peft_model(make(), config).eval())


def test_dropout_in_an_adapter_is_refused():
    model = peft.get_peft_model(make(), lora(lora_dropout=0.5)).eval()
    cache = ModelCache(model)
    keys(model.get_base_model()).train()
    with pytest.raises(errors.UnsupportedError, match="training mode"):
        cache.generate(PROMPT, max_new_tokens=1)


def train(model):
    model.train()(PROMPT, labels=PROMPT).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    model.eval()


def nudge_one_bit(model):
    keys(model).weight.data.view(torch.int32)[-1, -1] ^= 1


def swap_rows(model):
    rows = keys(model).weight.detach().numpy()
    rows[[0, 1]] = rows[[1, 0]]


@pytest.mark.parametrize(
    "change",
    [
        train,
        nudge_one_bit,
        swap_rows,
        lambda model: keys(model).weight.data.neg_(),
        lambda model: setattr(keys(model).weight, "data", keys(model).weight.data * 2),
        lambda model: model.load_state_dict(make(seed=1).state_dict()),
        lambda model: model.load_state_dict(make(seed=1).state_dict(), assign=True),
        lambda model: model.half().float(),
    ],
)
@pytest.mark.parametrize("identity", [None, "mine"])
def test_changed_weights_miss_and_restored_ones_hit(change, identity):
    model = make()
    saved = copy.deepcopy(model.state_dict())
    rope = model.model.rotary_emb
    frequencies = rope.inv_freq.clone()
    cache = ModelCache(model, model_identity=identity)
    assert hit(cache, model) == 0
    change(model)
    assert [hit(cache, model) for _ in range(2)] == [0, 64]
    model.load_state_dict(saved)
    for buffer in rope.buffers():
        buffer.copy_(frequencies)
    assert hit(cache, model) == 64


def test_weights_made_in_inference_mode_are_watched_too():
    with torch.inference_mode():
        model = make()
        cache = ModelCache(model)
        assert [hit(cache, model) for _ in range(2)] == [0, 64]
        keys(model).weight.mul_(2)
        assert hit(cache, model) == 0


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        ("model.layers.0.self_attn", "scaling", 0.1),
        ("model.layers.0.input_layernorm", "variance_epsilon", 0.1),
        ("model.rotary_emb", "inv_freq", torch.ones(8)),
        ("model.layers.0.mlp", "act_fn", torch.nn.Tanh()),
        ("model.layers.0.mlp", "pair", TwoTensor(torch.ones(2), torch.ones(2))),
    ],
)
def test_a_changed_setting_of_a_module_misses(monkeypatch, owner, name, value):
    model = make()
    cache = ModelCache(model)
    assert hit(cache, model) == 0
    with monkeypatch.context() as patch:
        patch.setattr(model.get_submodule(owner), name, value, raising=False)
        assert [hit(cache, model) for _ in range(2)] == [0, 64]
    assert hit(cache, model) == 64


@dataclasses.dataclass
class Settings:
    scale: float


def scaled(factor):
    return lambda states: states * factor


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("act_fn", torch.nn.functional.silu, torch.tanh),
        ("act_fn", scaled(1), scaled(2)),
        ("act_fn", partial(torch.mul, other=1), partial(torch.mul, other=2)),
        ("table", np.zeros(4), np.ones(4)),
        ("settings", Settings(1), Settings(2)),
    ],
)
def test_so_does_another_function_array_or_dataclass(name, first, second):
    model = make()
    mlp = model.model.layers[0].mlp
    vars(mlp)["act_fn"] = mlp._modules.pop("act_fn").forward
    setattr(mlp, name, first)
    cache = ModelCache(model)
    for value, hits in [(first, 0), (second, 0), (copy.deepcopy(first), 64), (second, 64)]:
        setattr(mlp, name, value)
        assert hit(cache, model) == hits


def test_so_do_a_hook_and_another_precision():
    model = make()
    cache = ModelCache(model)
    assert hit(cache, model) == 0
    with keys(model).register_forward_hook(lambda *call: call[2] * 2):
        assert [hit(cache, model) for _ in range(2)] == [0, 64]
    with torch.autocast("cpu"):
        cache.generate(PROMPT, max_new_tokens=1)
    assert cache.pool.stats().prefix_cache_hits == 64
    model(PROMPT, output_hidden_states=True)  # transformers now has hooks of its own.
    assert hit(cache, model) == 64


def test_a_config_that_changes_what_layers_see_is_refused():
    model = make("mistral", sliding_window=12)
    cache = ModelCache(model)
    model.config.sliding_window = 20
    with pytest.raises(errors.InvalidArgumentError, match="attention has changed"):
        cache.generate(PROMPT, max_new_tokens=1)


@torch.no_grad()
@pytest.mark.parametrize("counted", [True, False])
def test_a_batch_that_outlives_a_change_recomputes_and_stores_nothing_mixed(counted):
    model = make()
    cache = ModelCache(model)
    batch = cache.batch()
    model(PROMPT[:, :40], **given(model, batch))
    weight = keys(model).weight if counted else keys(model).weight.data
    weight.neg_()
    expected = model(PROMPT).logits
    for place in range(40, 70):
        logits = model(PROMPT[:, place : place + 1], **given(model, batch)).logits
        if counted or place >= 47:  # The token that fills a block.
            torch.testing.assert_close(logits[:, 0], expected[:, place], atol=0.02, rtol=0)
    assert hit(cache, model) == 64
    weight.neg_()
    assert hit(cache, model) == 32


def test_a_pass_during_which_the_weights_change_stores_nothing():
    model = make()
    cache = ModelCache(model)
    pending = [keys(model).weight]

    def change_once(*_):
        if pending:
            pending.pop().neg_()

    with torch.no_grad(), model.model.embed_tokens.register_forward_hook(change_once):
        cache.generate(PROMPT, max_new_tokens=1)
        keys(model).weight.neg_()
        assert [hit(cache, model) for _ in range(2)] == [0, 64]


def test_no_salt_reaches_the_blocks_of_other_weights(monkeypatch):
    model = make()
    cache = ModelCache(model)
    salts, allocate = [], cache.pool.allocate

    def record(tokens, **scope):
        salts.append(scope["cache_salt"])
        return allocate(tokens, **scope)

    monkeypatch.setattr(cache.pool, "allocate", record)
    hit(cache, model, cache_salt="x")
    assert salts == ["x"]  # An unchanged model's blocks keep the keys that they always had.
    keys(model).weight.data.neg_()
    assert [hit(cache, model, cache_salt=salt) for salt in "xyx"] == [0, 0, 64]
    keys(model).weight.data.neg_()
    assert hit(cache, model, cache_salt=salts[1]) == 0


def test_the_fold_for_a_gpu_sees_each_kind_of_edit():
    from kvkeep.transformers.snapshot import fold

    def folded(tensor):
        return fold(tensor.contiguous().view(-1).view(torch.uint8)).tolist()

    weights = torch.randn(512, 512, generator=torch.Generator().manual_seed(0))
    order = [1, 0, *range(2, 512)]
    edits = [-weights, weights[order], weights[:, order], weights.T]
    for place in [(0, 0), (511, 511), (slice(None), 3)]:
        edits.append(weights.clone())
        edits[-1][place] *= -1
    assert folded(weights) == folded(weights.clone())
    assert all(folded(edit) != folded(weights) for edit in edits)
    assert folded(weights.half().flatten()[1:]) == folded(weights.half().flatten()[1:].clone())
