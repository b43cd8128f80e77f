import pytest
from gguf import TokenType
from tiny_checkpoint import (
    BOS,
    BYTE_LEVEL,
    END_OF_TURN,
    EOS,
    TEKKEN_PATTERN,
    TEMPLATE,
    VOCAB_SIZE,
    TinyCheckpoint,
)

from kvkeep.errors import ModelError

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
LLAMA2 = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, MARK_SPACES]}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}


def sequence(*steps):
    return {"type": "Sequence", "pretokenizers": list(steps)}


def split(pattern, **changes):
    step = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return sequence(step | changes, BYTE_LEVEL | {"use_regex": False, "trim_offsets": True})


def wrap(*pieces):
    single = [{"Sequence" if piece == "A" else "SpecialToken": {"id": piece}} for piece in pieces]
    template = {"type": "TemplateProcessing", "single": single}
    return {"type": "Sequence", "processors": [BYTE_LEVEL, template]}


def with_tokenizer(**stages):
    model = TinyCheckpoint()
    model.tokenizer |= stages
    return model


@pytest.mark.parametrize(
    ("normalizer", "pre_tokenizer", "name"),
    [
        (None, BYTE_LEVEL, "gpt-2"),
        (None, {"type": "ByteLevel", "add_prefix_space": False}, "gpt-2"),
        (None, sequence({"type": "Digits", "individual_digits": True}, BYTE_LEVEL), "smollm"),
        (None, split(LLAMA3_PATTERN), "llama-bpe"),
        (None, split(LLAMA3_PATTERN.replace(r"\r\n", "\r\n")), "llama-bpe"),
        (None, split(LLAMA3_PATTERN, behavior="Removed", invert=True), "dbrx"),
        ({"type": "NFC"}, split(LLAMA3_PATTERN.replace("{1,3}", "")), "qwen2"),
    ],
)
def test_byte_level_splitters_are_recognised(convert, normalizer, pre_tokenizer, name):
    fields = convert(with_tokenizer(normalizer=normalizer, pre_tokenizer=pre_tokenizer)).fields
    assert fields["tokenizer.ggml.pre"] == name
    assert fields["tokenizer.ggml.merges"] == ["a b", "ab c"]


def test_gpt_neox_is_gpt_2_after_normalising(convert):
    fields = convert(with_tokenizer(normalizer={"type": "NFC"})).fields
    assert (fields["tokenizer.ggml.pre"], fields["tokenizer.kvkeep.normalizer"]) == ("gpt-2", "NFC")


@pytest.mark.parametrize(("ignores", "said"), [(True, None), (False, "false")])
def test_tekken_is_taken_to_ignore_merges_unless_the_file_denies_it(convert, ignores, said):
    model = with_tokenizer(pre_tokenizer=split(TEKKEN_PATTERN))
    model.tokenizer["model"]["ignore_merges"] = ignores
    fields = convert(model).fields
    assert fields["tokenizer.ggml.pre"] == "tekken"
    assert fields.get("tokenizer.kvkeep.ignore_merges") == said


@pytest.mark.parametrize(("family", "name"), [("mistral", "tekken"), ("llama", "llama-bpe")])
def test_mistrals_mistaken_pattern_is_mended(convert, family, name):
    model = with_tokenizer(pre_tokenizer=split(LLAMA3_PATTERN))
    model.config["model_type"] = family
    model.tokenizer["added_tokens"][-1]["content"] = "[INST]"
    assert convert(model).fields["tokenizer.ggml.pre"] == name


def test_gemmas_image_token_may_lie_past_the_embeddings(convert):
    model = TinyCheckpoint()
    expected = convert(model).bytes
    placeholder = {"id": VOCAB_SIZE, "content": "<image_soft_token>", "special": True}
    model.tokenizer["added_tokens"].append(placeholder)
    assert convert(model).bytes == expected


def test_a_processors_template_serves_where_the_tokenizer_has_none(convert):
    model = TinyCheckpoint()
    model.files["chat_template.json"] = {"chat_template": "processor's"}
    assert convert(model).fields["tokenizer.chat_template"] == TEMPLATE
    del model.files["tokenizer_config.json"]["chat_template"]
    assert convert(model).fields["tokenizer.chat_template"] == "processor's"


@pytest.mark.parametrize(("normalizer", "pre_tokenizer"), [(LLAMA2, None), (None, METASPACE)])
def test_sentencepiece_scores_follow_the_merges_and_not_the_ids(convert, normalizer, pre_tokenizer):
    model = with_tokenizer(normalizer=normalizer, pre_tokenizer=pre_tokenizer)
    vocab = {text: index for index, text in enumerate(["<0x0A>", "▁", "a", "b", "▁a", "ab"])}
    model.tokenizer["model"] |= {"byte_fallback": True, "vocab": vocab, "merges": ["a b", "▁ a"]}
    fields = convert(model).fields
    assert fields["tokenizer.ggml.model"] == "llama"
    assert fields["tokenizer.ggml.add_space_prefix"]
    assert fields["tokenizer.ggml.scores"][3:6] == [-2, -1, 0]
    assert fields["tokenizer.ggml.token_type"][:2] == [TokenType.BYTE, TokenType.NORMAL]


@pytest.mark.parametrize(
    ("stages", "named"),
    [
        ({"pre_tokenizer": split(LLAMA3_PATTERN.replace("1,3", "1,2"))}, "1,2"),
        ({"pre_tokenizer": split(LLAMA3_PATTERN, behavior="Removed")}, "Removed"),
        ({"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True}}, "add_prefix_space"),
        ({"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        ({"pre_tokenizer": METASPACE}, "byte_fallback"),
        ({"model": {"type": "Unigram"}}, "Unigram"),
        ({"post_processor": wrap("<eot>", "A")}, "post_processor"),
        ({"added_tokens": [{"id": VOCAB_SIZE, "content": "<x>", "special": True}]}, "<x>"),
        ({"added_tokens": []}, "'<s>', named in tokenizer_config.json"),
    ],
)
def test_an_unknown_tokenizer_is_refused_by_name(convert, stages, named):
    with pytest.raises(ModelError, match=named):
        convert(with_tokenizer(**stages))


def test_added_tokens_and_padding_have_their_types(convert):
    types = convert(TinyCheckpoint()).fields["tokenizer.ggml.token_type"]
    assert types[BOS:] == [TokenType.CONTROL] * 3 + [TokenType.USER_DEFINED] + [
        TokenType.UNUSED
    ] * (VOCAB_SIZE - BOS - 4)


@pytest.mark.parametrize(
    ("post_processor", "expected"),
    [(None, [False, False]), (wrap("<s>", "A"), [True, False]), (wrap("A", "</s>"), [False, True])],
)
def test_the_post_processor_decides_what_surrounds_a_prompt(convert, post_processor, expected):
    fields = convert(with_tokenizer(post_processor=post_processor)).fields
    assert [fields[f"tokenizer.ggml.add_{role}_token"] for role in ("bos", "eos")] == expected


def test_every_eos_id_is_kept_or_the_model_is_refused(convert):
    model = TinyCheckpoint(eos_token_id=7)
    model.files["generation_config.json"] = {"eos_token_id": [END_OF_TURN, EOS]}
    fields = convert(model).fields
    ids = [fields[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "eot", "eom")]
    assert ids == [EOS, END_OF_TURN, 7]
    model.config["eos_token_id"] = [7, 8]
    with pytest.raises(ModelError, match="one to three EOS ids"):
        convert(model)


def test_the_default_of_several_templates_is_used(convert):
    model = TinyCheckpoint()
    model.files["tokenizer_config.json"]["chat_template"] = [
        {"name": "tool_use", "template": "tools"},
        {"name": "default", "template": "plain"},
    ]
    assert convert(model).fields["tokenizer.chat_template"] == "plain"


def test_a_template_file_wins_and_files_saved_on_windows_read_the_same(convert, tmp_path):
    folder = TinyCheckpoint().save(tmp_path)
    assert convert(folder).fields["tokenizer.chat_template"] == TEMPLATE
    (folder / "chat_template.jinja").write_bytes("é\n{{ x }}".encode())
    clean = convert(folder)
    assert clean.fields["tokenizer.chat_template"] == "é\n{{ x }}"
    for file in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert convert(folder).bytes == clean.bytes


@pytest.mark.parametrize(("content", "named"), [(b"", "is empty"), (b"\xe9", "is not UTF-8")])
def test_an_unreadable_template_file_is_refused(convert, tmp_path, content, named):
    (TinyCheckpoint().save(tmp_path) / "chat_template.jinja").write_bytes(content)
    with pytest.raises(ModelError, match=named):
        convert(tmp_path)


def own_keys(converted):
    return {key: value for key, value in converted.fields.items() if "tokenizer.kvkeep" in key}


def test_only_what_llama_cpp_cannot_be_told_gets_keys_of_our_own(convert):
    model = TinyCheckpoint()
    assert own_keys(convert(model)) == {}
    for added in model.tokenizer["added_tokens"]:
        added["normalized"] = True  # With no normalizer, as in GPT-2's file.
    assert own_keys(convert(model)) == {}
    model.tokenizer["added_tokens"][1] |= {"rstrip": True, "normalized": False}
    assert own_keys(convert(model)) == {
        "tokenizer.kvkeep.rstrip": f"{EOS}",
        "tokenizer.kvkeep.normalized": f"{BOS} {BOS + 2} {BOS + 3}",
    }


def test_tokens_that_only_transformers_own_files_add_are_kept(convert):
    def added(model):
        fields = convert(model).fields
        return [fields[f"tokenizer.ggml.{name}"][270] for name in ("tokens", "token_type")]

    model = TinyCheckpoint()
    model.files["added_tokens.json"] = {"<old>": 270, "<s>": BOS}
    assert added(model) == ["<old>", TokenType.USER_DEFINED]
    decoder = {"270": {"content": "<new>", "special": True}}
    model.files["tokenizer_config.json"]["added_tokens_decoder"] = decoder
    assert added(model) == ["<new>", TokenType.CONTROL]
    decoder["last"] = {"content": "<x>"}
    with pytest.raises(ModelError, match=r"'last' in tokenizer_config\.json"):
        convert(model)


def test_template_files_put_aside_those_of_the_config(convert, tmp_path):
    def templates():
        fields = convert(tmp_path).fields
        return [fields.get(f"tokenizer.chat_template{name}") for name in ("", ".tool_use")]

    model = TinyCheckpoint()
    model.files["tokenizer_config.json"]["chat_template"] = [
        {"name": name, "template": f"config's {name}"} for name in ("default", "tool_use")
    ]
    (model.save(tmp_path) / "chat_template.jinja").write_text("plain")
    assert templates() == ["plain", None]
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_bytes(b"\xef\xbb\xbfa\r\nb")
    assert templates() == ["plain", "a\nb"]
    (tmp_path / "chat_template.jinja").unlink()
    assert templates() == ["config's default", "a\nb"]
