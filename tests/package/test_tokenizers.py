"""Served tokens against those of `tokenizers`, for tokenizers that are trained here in the form of
each family's published one."""

import json
import random

import pytest
from harness import Server
from tiny_checkpoint import TEKKEN_PATTERN, TinyCheckpoint
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre
from tokenizers.processors import TemplateProcessing

ENDING, DIGITS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\p{N}{1,3}"
LOWER_WORD, UPPER_WORD, _, SIGNS, *SPACES = TEKKEN_PATTERN.split("|")
O200K = "|".join([f"{LOWER_WORD}{ENDING}?", f"{UPPER_WORD}{ENDING}?", DIGITS, SIGNS, *SPACES])
CL100K = "|".join([ENDING, r"[^\r\n\p{L}\p{N}]?\p{L}+", DIGITS, SIGNS.replace("/", ""), *SPACES])

PIECES = [
    *("the", "The", "HTTP", "camelCase", "it", "'s", "'LL", "'", "’", "a", "A", "ǅ", "ʰ"),
    *("Привет", "ПРИВЕТ", "Éé", "ß", "e\u0301", "\u0301", "नमस्ते", "ि", "สวัสดี", "مَرْحَبًا", "日本語"),
    *("1", "2024", "٣", "½", ".", "...", "/", "//", "<", "|>", "</", "_", "🦙", "👩\u200d💻"),
    *(" ", " ", " ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", "\u00a0", "\u3000", "\x85"),
]
UNSEEN = ["\0", "\U00013000", "ᚠ", "\x1f", "\u2028", "<s>", "</s>", "<|end|>"]


def texts(seed, count, pieces):
    draw = random.Random(seed)
    return ["".join(draw.choices(pieces, k=draw.randint(1, 30))) for _ in range(count)]


def train(splitter, alphabet=()):
    """Its words are longer than the tokenizer's, so that a cut in the wrong place shows."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitter
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=alphabet, max_token_length=14)
    tokenizer.train_from_iterator(texts(0, 600, PIECES), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return list(model["vocab"]), list(map(tuple, model["merges"]))


def numbered(tokens):
    return {token: index for index, token in enumerate(dict.fromkeys(tokens))}


def byte_level(*steps, ignore_merges=False, use_regex=False):
    plain = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens, merges = train(plain, pre.ByteLevel.alphabet())
    # Without the last merges, some words are tokens only if merges are ignored.
    tokenizer = Tokenizer(models.BPE(numbered(tokens), merges[:-300], ignore_merges=ignore_merges))
    last = pre.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    tokenizer.pre_tokenizer = pre.Sequence([*steps, last])
    tokenizer.add_special_tokens(["<s>", "</s>", "<|end|>"])
    return tokenizer


def sentencepiece(*, normalizer=None, splitter=None, added=()):
    """As transformers converts SentencePiece's: every way to make a token is a merge."""
    trained, _ = train(pre.Metaspace(prepend_scheme="never", split=False))
    trained = [token for token in trained if "\n" not in token or not added]
    spelt_bytes = (f"<0x{byte:02X}>" for byte in range(256))
    vocab = numbered(["<unk>", "<s>", "</s>", *spelt_bytes, *map(str, added), *trained])
    merges = [
        (token[:cut], token[cut:])
        for token in vocab
        for cut in reversed(range(1, len(token)))
        if token[:cut] in vocab and token[cut:] in vocab and "<0x" not in token
    ]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    if normalizer:
        tokenizer.normalizer = normalizer
    if splitter:
        tokenizer.pre_tokenizer = splitter
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", "<|endoftext|>"])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in added])
    tokenizer.add_special_tokens([AddedToken("<|end|>", rstrip=not splitter, normalized=False)])
    tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


MARK_SPACES = normalizers.Replace(" ", "▁")
FORMS = {
    "gemma-3": lambda: sentencepiece(
        normalizer=MARK_SPACES,
        splitter=pre.Split(" ", "merged_with_previous"),
        added=[*("\n" * n for n in (3, 2, 1)), *("▁" * n for n in (5, 4, 3, 2))],
    ),
    "mistral-7b": lambda: sentencepiece(
        splitter=pre.Metaspace(prepend_scheme="first", split=False)
    ),
    "phi-3": lambda: sentencepiece(
        normalizer=normalizers.Sequence([normalizers.Prepend("▁"), MARK_SPACES])
    ),
    "tekken": lambda: byte_level(pre.Split(Regex(TEKKEN_PATTERN), "isolated"), ignore_merges=True),
    "gpt-oss": lambda: byte_level(pre.Split(Regex(O200K), "isolated"), ignore_merges=True),
    "phi-4-mini": lambda: byte_level(pre.Split(Regex(O200K), "removed", invert=True)),
    "phi-4": lambda: byte_level(pre.Split(Regex(CL100K), "removed", invert=True)),
    "smollm3": lambda: byte_level(pre.Split(Regex(CL100K), "isolated"), ignore_merges=True),
    "granite-3": lambda: byte_level(pre.Digits(individual_digits=True), use_regex=True),
}
QUICK = ("gemma-3", "gpt-oss")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FORMS]
)
def test_awkward_text_gets_the_tokens_that_tokenizers_gives(name, tmp_path):
    tokenizer = FORMS[name]()
    size = tokenizer.get_vocab_size()
    model = TinyCheckpoint(vocab_size=size, tie_word_embeddings=True)
    embedding = model.tensors["model.embed_tokens.weight"]
    model.tensors["model.embed_tokens.weight"] = embedding[:1].repeat(size, axis=0)
    model.files["tokenizer.json"] = json.loads(tokenizer.to_str())
    # Long texts are tokenised in parts.
    samples = [*texts(1, 150, PIECES + UNSEEN), "".join(texts(2, 400, PIECES)), " " * 70 + "a"]
    if name in ("tekken", "gpt-oss", "phi-4-mini"):  # llama.cpp's patterns take this for no "s".
        samples += texts(3, 20, ["it", "'ſ", "'", "ſ", "a"])
    with Server(model=model.save(tmp_path / name)) as server:  # llama.cpp has rules by name.
        for text in samples:
            tokens = server.post("/tokenize", prompt=text)["tokens"]
            assert tokens == tokenizer.encode(text).ids, ascii(text[:200])
        indented = server.post("/tokenize", prompt="a\n    b", return_token_strs=True)
    assert "".join(indented["token_strs"]).endswith("a\n    b")
