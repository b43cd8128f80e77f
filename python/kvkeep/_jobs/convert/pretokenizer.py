"""Recognises how a tokenizer.json splits text, and gives llama.cpp's name for the same thing.

llama.cpp has a fixed set of splitters. The wrong one still gives tokens, only not those that the
model was trained on, so only a pipeline that is known here, to the letter, is accepted.
"""

import json
from dataclasses import dataclass, replace
from typing import Any

from kvkeep._jobs.convert.settings import Settings
from kvkeep.errors import ModelError

Step = dict[str, Any]


@dataclass(frozen=True)
class Scheme:
    name: str  # GGUF's `tokenizer.ggml.pre`.
    sentencepiece: bool = False  # Otherwise byte-level BPE.
    add_space_prefix: bool = False
    # What llama.cpp has no field for, where it is not what kvkeep assumes of `name`.
    normalizer: str = ""
    metaspace: str = ""
    ignore_merges: str = ""


def _byte_level(*, use_regex: bool) -> Step:
    return {"type": "ByteLevel", "add_prefix_space": False, "use_regex": use_regex}


def _split(pattern: str, *, inverted: bool = False) -> list[Step]:
    """Each pattern here matches every character, so to remove what does not match is the same as
    to isolate what does."""
    behavior = "Removed" if inverted else "Isolated"
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior}
    return [split | {"invert": inverted}, _byte_level(use_regex=False)]


def _words(digits: str) -> str:
    """Llama 3 and Qwen2 differ only in how many digits stay together."""
    return (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def _words_by_case(ending: str, digits: str) -> str:
    """Mistral's Tekken and OpenAI's o200k. src/server/llama/cased_words.h matches these two."""
    lead = r"[^\r\n\p{L}\p{N}]?"
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    others = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    return f"{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}|{digits}|{others}"


def _metaspace(prepend: str) -> Step:
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend, "split": False}


_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_NFC = {"type": "NFC"}
# Gemma's, which finds nothing to split at once spaces are marked.
_AFTER_SPACES = {
    "type": "Split",
    "pattern": {"String": " "},
    "behavior": "MergedWithPrevious",
    "invert": False,
}
_O200K = _words_by_case("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}")
# These take a word that is in the vocabulary whole, without merging up to it.
_IGNORING_MERGES = ("llama-bpe", "tekken")
# kvkeep merges these by itself, and so can do that or not.
_MERGED_BY_KVKEEP = ("gpt-4o", "tekken")
_EACH_DIGIT = {"type": "Digits", "individual_digits": True}
_PREFIXED = Scheme("default", sentencepiece=True, add_space_prefix=True)
_UNPREFIXED = Scheme("default", sentencepiece=True)

# The normalizer's steps followed by the pre-tokenizer's.
_KNOWN: list[tuple[list[Step], Scheme]] = [
    ([_byte_level(use_regex=True)], Scheme("gpt-2")),
    ([_EACH_DIGIT, _byte_level(use_regex=True)], Scheme("smollm")),
    ([_NFC, _byte_level(use_regex=True)], Scheme("gpt-2", normalizer="NFC")),  # GPT-NeoX, Mamba.
    (_split(_words(r"\p{N}{1,3}")), Scheme("llama-bpe")),
    (_split(_words(r"\p{N}{1,3}"), inverted=True), Scheme("dbrx")),  # Granite 4, Phi-4.
    (_split(_words(r"\p{N}")), Scheme("qwen2", normalizer="none")),
    ([_NFC, *_split(_words(r"\p{N}"))], Scheme("qwen2")),
    (_split(_words_by_case("", r"\p{N}")), Scheme("tekken")),
    (_split(_O200K), Scheme("gpt-4o")),
    (_split(_O200K, inverted=True), Scheme("gpt-4o")),
    ([{"type": "Prepend", "prepend": "▁"}, _MARK_SPACES], _PREFIXED),
    ([_metaspace("first")], replace(_PREFIXED, metaspace="first")),
    ([_metaspace("always")], replace(_PREFIXED, metaspace="always")),
    ([_MARK_SPACES], _UNPREFIXED),
    ([_MARK_SPACES, _AFTER_SPACES], _UNPREFIXED),
    ([_metaspace("never")], replace(_UNPREFIXED, metaspace="never")),
]


def steps(node: Settings, list_field: str) -> list[Step]:
    """One stage of the pipeline as a flat list, without the settings that cannot change ids."""
    if node.fields.get("type") == "Sequence":
        return [step for child in node.objects(list_field) for step in steps(child, list_field)]
    return [{k: v for k, v in node.fields.items() if k != "trim_offsets"}] if node.fields else []


def _in_usual_spelling(step: Step) -> Step:
    match step:
        case {"type": "ByteLevel"}:  # GPT-2's own file is older than this field.
            return {"use_regex": True} | step
        # Some files have line breaks in a pattern, where most have their escapes.
        case {"type": "Split", "pattern": {"Regex": str(pattern)}}:
            return step | {"pattern": {"Regex": pattern.replace("\r", r"\r").replace("\n", r"\n")}}
    return step


def recognise(tokenizer: Settings) -> Scheme:
    model = tokenizer.section("model")
    model.require("type", "BPE")
    model.require("continuing_subword_prefix", "")
    model.require("end_of_word_suffix", "")
    found = steps(tokenizer.section("normalizer"), "normalizers")
    found += steps(tokenizer.section("pre_tokenizer"), "pretokenizers")
    found = [_in_usual_spelling(step) for step in found]
    for known, scheme in _KNOWN:
        if found == known:
            if model.get("byte_fallback", bool, False) != scheme.sentencepiece:
                raise model.unsupported("byte_fallback")
            ignores = model.get("ignore_merges", bool, False)
            if scheme.name in _MERGED_BY_KVKEEP and ignores != (scheme.name in _IGNORING_MERGES):
                return replace(scheme, ignore_merges=json.dumps(ignores))
            if scheme.name not in _IGNORING_MERGES:
                model.require("ignore_merges", False)
            return scheme
    raise ModelError(
        f"tokenizer.json has a pre-tokenizer that kvkeep does not know: {json.dumps(found)[:600]}"
    )
