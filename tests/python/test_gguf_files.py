import pytest

from kvkeep._jobs.pull.gguf_files import choose
from kvkeep.errors import ModelError

FILES = [
    "README.md",
    "m-BF16.gguf",
    "m-IQ4_XS.gguf",
    "m-Q2_K.gguf",
    "m-Q2_K_L.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m.q4_k_m.gguf",
    "m-Q4_0_4_4.gguf",
    "mmproj-m-F16.gguf",
    "mmproj-m-Q8_0.gguf",
    "imatrix.gguf",
    "Q6_K/m-00002-of-00002.gguf",
    "Q6_K/m-00001-of-00002.gguf",
]


@pytest.mark.parametrize(
    ("suffix", "files"),
    [
        ("Q4_K_M", ["m.q4_k_m.gguf"]),
        ("bf16", ["m-BF16.gguf"]),
        ("Q2_K", ["m-Q2_K.gguf"]),
        ("UD-Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        ("m-IQ4_XS.gguf", ["m-IQ4_XS.gguf"]),
        ("q6_k", ["Q6_K/m-00001-of-00002.gguf", "Q6_K/m-00002-of-00002.gguf"]),
        (None, ["m.q4_k_m.gguf"]),
    ],
)
def test_a_suffix_names_one_model(suffix, files):
    assert list(choose("o/m", FILES, suffix).files) == files


@pytest.mark.parametrize("suffix", ["Q4_K", "F16", "Q8_0", "Q4_XS", "Q4_0"])
def test_a_near_miss_lists_what_exists(suffix):
    with pytest.raises(ModelError) as error:
        choose("o/m", FILES, suffix)
    types = "Q6_K, BF16, IQ4_XS, Q2_K, Q2_K_L, Q4_0_4_4, Q4_K_XL, Q4_K_M"
    assert str(error.value) == f"o/m has no {suffix}; it has {types}"


def test_the_default_is_q8_0_or_else_the_only_model():
    assert choose("o/m", [*FILES, "m-q8_0.gguf"], None).files == ("m-q8_0.gguf",)
    assert choose("o/m", ["model.gguf", "mmproj.gguf"], None).files == ("model.gguf",)


def test_ambiguity_is_never_settled_by_a_guess():
    with pytest.raises(ModelError, match=r"add a suffix: a-fp16\.gguf, b-F16\.gguf"):
        choose("o/m", ["a-fp16.gguf", "b-F16.gguf"], "F16")


def test_a_missing_part_is_named():
    with pytest.raises(ModelError, match="lacks Q6_K/m-00001-of-00002"):
        choose("o/m", FILES[:-1], "Q6_K")
