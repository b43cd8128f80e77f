"""A model's own defaults for generation, and the blocks of a conversion that gains them."""

import gguf
import make_models
import pytest
from harness import CHAT, COMPLETIONS, cached, run, user
from tiny_checkpoint import TinyCheckpoint

from kvkeep._jobs.convert.checkpoint import Checkpoint

PROMPT = list(range(100))
NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}


def converted(folder, generation=None, model=None):
    model = model or TinyCheckpoint()
    if generation:
        model.files["generation_config.json"] = generation
    Checkpoint(model.save(folder)).write_gguf(folder / "tiny.gguf", "tiny", "F32")
    return folder / "tiny.gguf"


def with_keys(path, keys):
    """A GGUF as others make them."""
    model = make_models.Builder(path, "llama")
    make_models.dense(model)
    for key, value in keys.items():
        model.writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    model.write()
    return path


def replies(server, **fields):
    """On each API."""
    fields = {"max_tokens": 24, "ignore_eos": True} | fields
    return (
        server.post(COMPLETIONS, prompt="abc", **fields)["choices"][0]["text"],
        server.post(CHAT, messages=user("abc"), **fields)["choices"][0]["message"]["content"],
        str(server.post("/v1/messages", messages=user("abc"), **fields)["content"]),
    )


def test_a_checkpoint_with_top_k_1_gives_one_reply(serve, tmp_path):
    model = TinyCheckpoint()
    model.files["generation_config.json"] = {"do_sample": True, "top_k": 1}
    server = serve(model=model.save(tmp_path / "tiny"))
    assert len({replies(server) for _ in range(20)}) == 1
    assert len({replies(server, top_k=0, seed=seed) for seed in range(3)}) == 3
    assert "The model's defaults: top_k=1\n" in server.log()


@pytest.mark.parametrize(
    ("generation", "fields"),
    [
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
        ({"temperature": 0.3}, {"temperature": 0.3}),
        ({"do_sample": True, "top_p": 0.4}, {"top_p": 0.4}),
        ({"min_p": 0.6}, {"min_p": 0.6}),
        ({"repetition_penalty": 50}, {"repetition_penalty": 50}),
    ],
)
def test_a_default_holds_where_a_request_is_silent(serve, tmp_path, generation, fields):
    server = serve(model=converted(tmp_path, generation))
    silent = replies(server, seed=1)
    assert silent == replies(server, seed=1, **NEUTRAL | fields)
    assert silent == replies(server, seed=1, **dict.fromkeys(NEUTRAL))
    assert silent != replies(server, seed=1, **NEUTRAL)


def test_max_new_tokens_is_a_default_and_no_limit(serve, tmp_path):
    server = serve(model=converted(tmp_path, {"max_new_tokens": 5}))
    for fields, count in [({}, 5), ({"max_tokens": 9}, 9)]:
        reply = server.post(CHAT, messages=user("abc"), ignore_eos=True, **fields)
        assert reply["usage"]["completion_tokens"] == count


def test_a_beam_search_sets_a_default_penalty_aside(serve, tmp_path):
    search = {"prompt": "abc", "n": 2, "use_beam_search": True}
    server = serve(model=converted(tmp_path / "penalised", {"repetition_penalty": 50}))
    plain = serve(model=converted(tmp_path / "plain"))
    assert (
        server.post(COMPLETIONS, **search)["choices"]
        == plain.post(COMPLETIONS, **search)["choices"]
    )
    error = server.refusal(COMPLETIONS, search | {"repetition_penalty": 50})
    assert error["param"] == "repetition_penalty"


def test_llama_cpps_keys_are_defaults_too(serve, server, tmp_path):
    keys = {"temp": 0.5, "top_k": 7, "top_p": 3.0, "min_p": "x", "mirostat": 2}
    keys |= {"penalty_repeat": 9.0, "penalty_last_n": 0}
    keys = {f"general.sampling.{name}": value for name, value in keys.items()}
    other = serve(model=with_keys(tmp_path / "other.gguf", keys))
    expected = replies(other, seed=1, **NEUTRAL | {"temperature": 0.5, "top_k": 7})
    assert replies(other, seed=1) == expected != replies(other, seed=1, **NEUTRAL)
    warning = next(line for line in other.log().splitlines() if "cannot apply" in line)
    assert all(name in warning for name in ("top_p", "min_p", "mirostat"))
    assert "defaults" not in server.log().lower()


@pytest.fixture
def hit(serve, tmp_path):
    """Serves a model on one disk cache, and gives the tokens that a prompt finds there."""

    def ask(model):
        disk = "--disk-cache", tmp_path / "kv", "--disk-cache-size", "16MiB"
        server = serve(*disk, "--cache-timeout", "20s", model=model)
        count = cached(server.complete(PROMPT, 1))
        server.stop()
        return count

    return ask


def test_blocks_outlast_a_conversion_that_gains_only_defaults(hit, tmp_path):
    generation = {"temperature": 0.6, "top_k": 20, "max_new_tokens": 99}
    assert hit(converted(tmp_path / "before")) == 0
    assert hit(converted(tmp_path / "after", generation)) == 96
    assert hit(converted(tmp_path / "rope", generation, TinyCheckpoint(rope_theta=5))) == 0
    model = TinyCheckpoint()
    model.tensors["lm_head.weight"][-1, -1] += 1  # The file's last value.
    assert hit(converted(tmp_path / "weights", generation, model)) == 0


def test_so_do_those_of_the_quantisers_types(hit, tmp_path):
    model, paths = TinyCheckpoint(), []
    for generation in ({}, {"top_p": 0.9}):
        model.files["generation_config.json"] = generation
        paths.append(run("pull", f"{model.save(tmp_path / 'tiny')}:Q4_0").stdout.strip())
    assert paths[0] != paths[1]
    assert [hit(path) for path in paths] == [0, 96]


def test_a_file_cannot_leave_a_setting_of_kv_out_of_its_digest(hit, tmp_path):
    def listing(key, value):
        return with_keys(tmp_path / f"{key}.gguf", {key: value, "kvkeep.added_keys": [key]})

    assert hit(with_keys(tmp_path / "plain.gguf", {})) == 0
    assert hit(listing("general.sampling.temp", 0.5)) == 96
    assert hit(listing("llama.rope.scale_linear", 2.0)) == 0
    # Without the list, every key counts, as it did for the blocks that are stored already.
    assert hit(with_keys(tmp_path / "unlisted.gguf", {"general.sampling.temp": 0.5})) == 0
