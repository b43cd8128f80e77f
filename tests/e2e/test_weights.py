"""Answers follow from the weights that were loaded, and from numbers: or the request fails."""

import json
import shutil

import make_models
import pytest
from harness import COMPLETIONS, GREEDY, MODELS, Server, cached, pool, run, tokens

# No built-in text has this token, and the checks at load do not use it.
RARE = 1
SOUND = [token + 2 for token in tokens(1, 100)]
OTHER = [token + 2 for token in tokens(2, 100)]


def disk(folder):
    return "--disk-cache", folder / "blocks", "--disk-cache-size", "64MiB", "--cache-timeout", "1m"


@pytest.mark.parametrize(
    "parts", [["llama"], ["llama-split-00001-of-00002", "llama-split-00002-of-00002"]]
)
def test_a_server_keeps_its_weights_when_their_file_is_overwritten(serve, cold, tmp_path, parts):
    def restore():
        return [shutil.copy(MODELS / f"{part}.gguf", tmp_path) for part in parts]

    files = restore()
    server = serve(*disk(tmp_path), model=files[0])
    for file in files:
        shutil.copyfile(MODELS / "qwen2.gguf", file)
    assert server.ask_like(cold, SOUND) == 0
    for file in files:
        shutil.copyfile("/dev/null", file)
    assert server.ask_like(cold, OTHER) == 0
    server.stop()

    restarted = serve(*disk(tmp_path), model=restore()[0])
    assert restarted.ask_like(cold, SOUND) == restarted.ask_like(cold, OTHER) == 96


def test_the_size_of_the_pool_changes_no_answer(serve, tmp_path):
    """This model's original context is 1,024 tokens, and it has other RoPE factors beyond that."""
    phi3 = MODELS / "phi3.gguf"
    large = serve(*disk(tmp_path), model=phi3)
    answer = large.complete(SOUND, 8, logprobs=5)["choices"]
    bounded = {"prompt": tokens(3, 1500), "max_tokens": 4, "logprobs": 5, "kv_window": 128}
    bounded_answer = large.complete(**bounded)["choices"]
    large.stop()

    small = serve(*pool(512), model=phi3)
    assert small.complete(SOUND, 8, logprobs=5)["choices"] == answer
    assert small.complete(**bounded)["choices"] == bounded_answer
    assert cached(serve(*pool(512), *disk(tmp_path), model=phi3).complete(SOUND, 1)) == 96


def write_fragile_model(folder, gains, token=RARE):
    """One layer. Only `token` has anything in channel 0, whose weights `gains` sets by matrix."""

    class Builder(make_models.Builder):
        def matrix(self, name, *shape, gain=1.0, **_):
            data = self.noise(shape, gain / shape[-1] ** 0.5)
            if name == "token_embd":
                data[:, 0] = 0
                data[token, 0] = 100
            elif name == "output":
                data[token] = 0  # So that it is never generated.
            elif name.endswith("attn_output"):
                data[0] = 0
            elif (weight := gains.get(name.removeprefix("blk.0."))) is not None:
                data[:, 0] = weight
            self.writer.add_tensor(f"{name}.weight", data)

    model = Builder(folder / "fragile.gguf", "llama")
    make_models.dense(model, layers=1)
    model.write()
    return folder / "fragile.gguf"


@pytest.mark.parametrize(
    ("gains", "dtype", "cause"),
    [
        ({"attn_k": 3e38}, "f16", "keys or values at position 99 overflow"),  # NaN, after RoPE.
        ({"attn_v": 3e38}, "int4", "keys or values at position 99 overflow"),  # Infinite.
        ({"attn_k": 1e5}, "f16", "keys or values at position 99 overflow"),  # Finite.
        ({"ffn_gate": 1e30, "ffn_up": 1e30}, "f16", "logits are NaN"),
    ],
)
def test_a_request_that_overflows_fails_alone_and_is_not_cached(tmp_path, gains, dtype, cause):
    flags = (*disk(tmp_path), "--kv-cache-dtype", dtype)
    model = write_fragile_model(tmp_path, gains)
    broken = {"prompt": [*OTHER[:99], RARE], "max_tokens": 4, **GREEDY}
    sound = {"prompt": SOUND, "max_tokens": 8, "logprobs": 5, **GREEDY}
    with Server(*flags, model=model) as server:
        alone = server.post(COMPLETIONS, **sound, cache_salt="alone")["choices"]
        with server.paused():
            calls = [server.send(COMPLETIONS, body) for body in (broken, sound)]
        (status, failure), (_, reply) = (call.result() for call in calls)
        assert status == 500, failure
        assert cause in failure["error"]["message"]
        assert reply["choices"] == alone

        streamed = server.send(COMPLETIONS, broken | {"stream": True, "n": 2}).result()[1]
        assert cause in json.dumps(streamed)
        server.stop()
    with Server(*flags, model=model) as server:
        assert cached(server.complete(OTHER, 1)) == 0
        assert cached(server.complete(SOUND, 1)) == 96


def test_quality_measures_nothing_on_keys_that_overflow(tmp_path):
    model = write_fragile_model(tmp_path, {"attn_k": 1e5}, token=ord("\a"))
    flags = ("--kv-cache-dtype", "int8", "--no-retrieval", "--text", tmp_path / "text")
    (tmp_path / "text").write_text("A bell rang. " * 20)
    assert run("quality", model, *flags).returncode == 0
    (tmp_path / "text").write_text("A bell rang\a " * 20)
    result = run("quality", model, *flags)
    assert result.returncode != 0
    assert "overflow" in result.stderr
