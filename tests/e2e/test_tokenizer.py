"""A converted checkpoint is served with the tokens that `tokenizers` gives for its tokenizer.json.

Each expected list is what tokenizers 0.23 gave for the file that is made here.
"""

import pytest
from agents import TEMPLATES, openai_tools
from harness import Server, user
from tiny_checkpoint import BYTE_LEVEL, TEKKEN_PATTERN, TinyCheckpoint, tokenizer

QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_STEPS = [
    {"type": "Split", "pattern": {"Regex": QWEN_PATTERN}, "behavior": "Isolated", "invert": False},
    BYTE_LEVEL | {"use_regex": False, "trim_offsets": False},
]
FLAGS = ("special", "lstrip", "rstrip", "single_word", "normalized")
ADDED = {
    "<eot>": ["special"],
    "<L>": ["special", "lstrip"],
    "<R>": ["special", "rstrip"],
    "<W>": ["single_word"],
    "<N>": ["normalized"],
    "<<L": [],
    "L>>>": [],
}


def with_added(vocab, merges, **model):
    added = [
        {"id": len(vocab) + index, "content": text} | {flag: flag in flags for flag in FLAGS}
        for index, (text, flags) in enumerate(ADDED.items())
    ]
    numbered = {text: index for index, text in enumerate(vocab)}
    return {
        "added_tokens": added,
        "model": {"type": "BPE", "vocab": numbered, "merges": merges} | model,
    }


def qwen(normalizer):
    """As in Qwen's own vocabulary, `</s>` is an ordinary token that no text gives."""
    stages = {"type": "Sequence", "pretokenizers": QWEN_STEPS}
    vocab = [*tokenizer()["model"]["vocab"], "</s>"]
    return with_added(vocab, ["a b"]) | {"normalizer": normalizer, "pre_tokenizer": stages}


def tekken():
    """The first merge spans the end of an "é" and the start of an "É"."""
    split = QWEN_STEPS[0] | {"pattern": {"Regex": TEKKEN_PATTERN}}
    stages = {"type": "Sequence", "pretokenizers": [split, QWEN_STEPS[1]]}
    vocab = [*tokenizer()["model"]["vocab"], "©Ã", "eÌ"]
    return with_added(vocab, ["© Ã", "e Ì"], ignore_merges=True) | {"pre_tokenizer": stages}


def sentencepiece(**stages):
    vocab = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    return with_added(vocab, ["▁ a"], byte_fallback=True) | stages


def metaspace(scheme):
    step = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return sentencepiece(pre_tokenizer=step)


LLAMA2 = [
    {"type": "Prepend", "prepend": "▁"},
    {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
]
# By tokenizer: a text, and its tokens as tokenizer.json spells them, with a space between.
CASES = {
    "qwen": (
        qwen({"type": "NFC"}),
        {
            "e\u0301": "Ã ©",
            "</s>": "< / s >",
            "a \u3000<L> a": "a <L> Ġ a",
            "a <R>\n\u00a0a": "a Ġ <R> a",
            "a<W> <W>.": "a < W > Ġ <W> .",
            "<N><N>\u0338<R>\u0338": "<N> < N â ī ¯ <R> Ì ¸",
            "<<L>>>": "<<L > > >",
        },
    ),
    "unnormalised": (qwen(None), {"e\u0301": "e Ì ģ"}),
    "tekken": (tekken(), {"éé": "Ã ©Ã ©", "éÉ": "Ã © Ã ī", "e\u0301": "eÌ ģ", "abc": "abc"}),
    "first": (metaspace("first"), {"a<eot>a": "▁a <eot> a", " a": "▁a", "<eot>a": "<eot> a"}),
    "always": (metaspace("always"), {"a<eot>a<eot> a": "▁a <eot> ▁a <eot> ▁a"}),
    "llama2": (
        sentencepiece(normalizer={"type": "Sequence", "normalizers": LLAMA2}),
        {" a<eot>a": "▁ ▁a <eot> ▁a", "a <N>a": "▁a <N> a", "a<N>": "▁a <0x3C> <0x4E> <0x3E>"},
    ),
}


def save(folder, description):
    model = TinyCheckpoint()
    model.files["tokenizer.json"] = description
    model.files["tokenizer_config.json"] |= {"bos_token": "<eot>", "eos_token": "<eot>"}
    return model.save(folder)


def spellings(description):
    added = {each["id"]: each["content"] for each in description["added_tokens"]}
    return {index: text for text, index in description["model"]["vocab"].items()} | added


@pytest.mark.parametrize("name", [name for name in CASES if name != "qwen"])
def test_spaces_and_accents_are_treated_as_the_checkpoint_says(serve, tmp_path, name):
    expect_cases(serve(model=save(tmp_path, CASES[name][0])), name)


def expect_cases(server, name):
    description, expected = CASES[name]
    spelt = spellings(description)
    found = {text: server.post("/tokenize", prompt=text)["tokens"] for text in expected}
    assert {text: " ".join(map(spelt.get, ids)) for text, ids in found.items()} == expected


@pytest.fixture(scope="module")
def qwen_server(tmp_path_factory):
    folder = save(tmp_path_factory.mktemp("qwen"), CASES["qwen"][0])
    (folder / "additional_chat_templates").mkdir()
    hermes = (TEMPLATES / "hermes.jinja").read_text()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(hermes)
    with Server(model=folder) as server:
        yield server


def test_qwens_text_is_normalised_and_added_tokens_match_by_their_flags(qwen_server):
    expect_cases(qwen_server, "qwen")


def test_an_ordinary_token_that_looks_like_an_end_neither_ends_a_reply_nor_hides(qwen_server):
    bias = {CASES["qwen"][0]["model"]["vocab"]["</s>"]: 100}
    reply = qwen_server.complete("a", 2, logit_bias=bias, ignore_eos=False)
    assert reply["choices"][0]["text"] == "</s></s>"
    only_null = {"type": "json_object", "schema": {"const": None}}
    reply = qwen_server.chat(
        user("a"), 9, logit_bias=bias, ignore_eos=False, response_format=only_null
    )
    assert reply["choices"][0]["message"]["content"] == "null"


def test_a_heap_of_accents_is_refused(qwen_server):
    accents = "\u0301\u0323" * 128
    qwen_server.post("/tokenize", prompt=f"x{accents} x{accents}")
    error = qwen_server.refusal("/tokenize", {"prompt": f"x{accents}\u0301"})
    assert "limit of 256" in error["message"]


def test_a_template_file_for_tools_renders_the_chats_that_have_them(qwen_server):
    def rendered(**body):
        reply = qwen_server.post("/tokenize", messages=user("Hi"), return_token_strs=True, **body)
        return "".join(reply["token_strs"])

    assert rendered() == "Hi"
    assert '"name": "weather"' in rendered(tools=openai_tools())
