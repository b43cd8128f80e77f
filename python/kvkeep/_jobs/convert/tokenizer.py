"""The vocabulary, special tokens and chat template: from a checkpoint's files to GGUF."""

import re
from pathlib import Path

import gguf
from gguf import TokenType

from kvkeep._jobs.convert import pretokenizer
from kvkeep._jobs.convert.settings import Settings
from kvkeep.errors import ModelError

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# How an added token is matched. src/server/llama/text_splitter.h reads them.
_MATCHING_FLAGS = ("lstrip", "rstrip", "single_word", "normalized")
# The Gemmas that cannot see have this token, past the end of their embeddings.
_IMAGE_PLACEHOLDER = "<image_soft_token>"


class Tokenizer:
    def __init__(self, folder: Path, config: Settings) -> None:
        tokenizer = Settings.read(folder / "tokenizer.json")
        settings = Settings.read(folder / "tokenizer_config.json", optional=True)
        self._scheme = pretokenizer.recognise(tokenizer)
        self._read_tokens(tokenizer, config.positive("vocab_size", int))
        self._add_tokens(_list_added_tokens(folder, tokenizer, settings), tokenizer)
        self._mend_mistrals_pattern(config)
        self._merges = _read_merges(tokenizer.section("model"))
        self._read_special_ids(folder, settings, config)
        self._add_bos, self._add_eos = self._read_affixes(tokenizer, settings)
        self._templates = _read_templates(folder, settings)

    def write(self, writer: gguf.GGUFWriter) -> None:
        writer.add_tokenizer_model("llama" if self._scheme.sentencepiece else "gpt2")
        writer.add_tokenizer_pre(self._scheme.name)
        writer.add_token_list(self._tokens)
        writer.add_token_types(self._types)
        if self._scheme.sentencepiece:
            writer.add_token_scores(self._scores())
        else:
            writer.add_token_merges([" ".join(pair) for pair in self._merges])
        writer.add_add_space_prefix(self._scheme.add_space_prefix)
        writer.add_add_bos_token(self._add_bos)
        writer.add_add_eos_token(self._add_eos)
        for add, token in (
            (writer.add_bos_token_id, self._bos),
            (writer.add_unk_token_id, self._unknown),
            (writer.add_pad_token_id, self._padding),
        ):
            if token is not None:
                add(token)
        adders = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        for add, token in zip(adders, self._eos, strict=False):
            add(token)
        writer.add_chat_template(
            [{"name": name, "template": source} for name, source in self._templates.items()]
        )
        rules = {"normalizer": self._scheme.normalizer, "metaspace": self._scheme.metaspace}
        rules["ignore_merges"] = self._scheme.ignore_merges
        rules |= {flag: " ".join(map(str, ids)) for flag, ids in self._flagged.items()}
        for name, value in rules.items():
            if value:
                writer.add_string(f"tokenizer.kvkeep.{name}", value)

    def _read_tokens(self, tokenizer: Settings, vocab_size: int) -> None:
        # Embedding matrices are often padded past the last token.
        self._tokens = [f"[PAD{index}]" for index in range(vocab_size)]
        self._types = [TokenType.UNUSED] * vocab_size
        self._ids: dict[str, int] = {}
        for text, index in tokenizer.section("model").get("vocab", dict).items():
            is_byte = self._scheme.sentencepiece and _BYTE_TOKEN.fullmatch(text)
            self._place(text, index, TokenType.BYTE if is_byte else TokenType.NORMAL)

    def _mend_mistrals_pattern(self, config: Settings) -> None:
        """Some of Mistral's checkpoints pair Tekken's vocabulary with Llama 3's pattern, by
        mistake. transformers warns of that, and mends it with `fix_mistral_regex`."""
        is_mistral = config.get("model_type", str) in ("mistral", "ministral", "ministral3")
        if is_mistral and self._scheme.name == "llama-bpe" and "[INST]" in self._ids:
            self._scheme = pretokenizer.Scheme("tekken")

    def _is_left_out(self, index: int, added: Settings) -> bool:
        """llama.cpp would print an added token's U+2581 as it is. So Gemma's runs of spaces stay
        the ordinary tokens that they also are."""
        text = added.get("content", str)
        if self._scheme.sentencepiece and not text.strip("▁") and not added.get("special", bool):
            return self._ids.get(text) == index
        return text == _IMAGE_PLACEHOLDER and index >= len(self._tokens)

    def _add_tokens(self, listed: dict[int, Settings], tokenizer: Settings) -> None:
        listed = {i: added for i, added in listed.items() if not self._is_left_out(i, added)}
        for index, added in listed.items():
            kind = TokenType.CONTROL if added.get("special", bool) else TokenType.USER_DEFINED
            self._place(added.get("content", str), index, kind)
        self._flagged = {
            flag: sorted(index for index, added in listed.items() if added.get(flag, bool, False))
            for flag in _MATCHING_FLAGS
        }
        # Then the flag would only put them after the others, and there are none.
        if "normalizer" not in tokenizer and len(self._flagged["normalized"]) == len(listed):
            del self._flagged["normalized"]

    def _place(self, text: str, index: object, kind: TokenType) -> None:
        checked = self._checked_id(index, f"token {text!r} in tokenizer.json")
        self._tokens[checked], self._types[checked], self._ids[text] = text, kind, checked

    def _checked_id(self, index: object, what: str) -> int:
        if type(index) is not int or not 0 <= index < len(self._tokens):
            raise ModelError(f"{what} has id {index!r}, outside `vocab_size` {len(self._tokens)}")
        return index

    def _read_special_ids(self, folder: Path, settings: Settings, config: Settings) -> None:
        legacy = Settings.read(folder / "special_tokens_map.json", optional=True)
        generation = Settings.read(folder / "generation_config.json", optional=True)

        def named(role: str) -> list[int]:
            field = f"{role}_token"
            source = settings if field in settings else legacy
            if field not in source:
                return []
            if isinstance(source.fields[field], dict):
                source, field = source.section(field), "content"
            text = source.get(field, str)
            if text not in self._ids:
                raise ModelError(f"{text!r}, named in {source.origin}, is not in tokenizer.json")
            return [self._ids[text]]

        def numbered(source: Settings, field: str) -> list[int]:
            value = source.fields[field] if field in source else []
            ids = value if isinstance(value, list) else [value]
            return [self._checked_id(index, f"`{field}` in {source.origin}") for index in ids]

        self._bos = next(iter(named("bos") or numbered(config, "bos_token_id")), None)
        self._unknown = next(iter(named("unk")), None)
        self._padding = next(iter(named("pad")), None)
        if self._scheme.sentencepiece and self._unknown is not None:
            self._types[self._unknown] = TokenType.UNKNOWN
        # The tokenizer's own comes first, because that is the one that templates print.
        eos = named("eos") + numbered(generation, "eos_token_id") + numbered(config, "eos_token_id")
        self._eos = list(dict.fromkeys(eos))
        if not 1 <= len(self._eos) <= 3:
            raise ModelError(f"a GGUF holds one to three EOS ids; the checkpoint has {self._eos}")

    def _read_affixes(self, tokenizer: Settings, settings: Settings) -> tuple[bool, bool]:
        """Whether BOS goes before a plain prompt, and whether EOS goes after it."""
        steps = pretokenizer.steps(tokenizer.section("post_processor"), "processors")
        steps = [step for step in steps if step.get("type") != "ByteLevel"]
        if not steps:
            add_bos = settings.get("add_bos_token", bool, False)
            return add_bos, settings.get("add_eos_token", bool, False)
        if [step.get("type") for step in steps] == ["TemplateProcessing"]:
            pieces = [
                self._ids.get(piece.section("SpecialToken").get("id", str), -1)
                if "SpecialToken" in piece
                else "prompt"
                for piece in Settings("tokenizer.json's post_processor", steps[0]).objects("single")
            ]
            add_bos, add_eos = pieces[:1] == [self._bos], pieces[-1:] == self._eos[:1]
            if pieces[add_bos : len(pieces) - add_eos] == ["prompt"]:
                return add_bos, add_eos
        raise tokenizer.unsupported("post_processor")

    def _scores(self) -> list[float]:
        """llama.cpp's SentencePiece merges the pair whose result scores highest, so a token's
        score is minus the rank of the first merge that makes it."""
        ranks: dict[str, int] = {}
        for left, right in self._merges:
            ranks.setdefault(left + right, len(ranks))
        return [-float(ranks.get(token, len(ranks))) for token in self._tokens]


def _list_added_tokens(
    folder: Path, tokenizer: Settings, settings: Settings
) -> dict[int, Settings]:
    """By id. transformers adds to tokenizer.json's those of tokenizer_config.json, which win, or
    for want of these those of added_tokens.json."""
    listed = {added.get("id", int): added for added in tokenizer.objects("added_tokens")}
    if "added_tokens_decoder" in settings:
        decoder = settings.section("added_tokens_decoder")
        for index in decoder.fields:
            if not index.isdecimal():
                raise ModelError(f"{index!r} in {decoder.origin} is not a token's id")
            added = decoder.section(index)
            special = added.get("special", bool, False)
            defaults = {"special": special, "normalized": not special}
            listed[int(index)] = Settings(added.origin, defaults | added.fields)
        return listed
    older = Settings.read(folder / "added_tokens.json", optional=True)
    for text in older.fields:
        fields = {"content": text, "special": False, "normalized": True}
        listed.setdefault(older.get(text, int), Settings(older.origin, fields))
    return listed


def _read_merges(model: Settings) -> list[tuple[str, str]]:
    merges = []
    for merge in model.get("merges", list):
        match merge.split(" ") if isinstance(merge, str) else merge:
            case [str(left), str(right)]:
                merges.append((left, right))
            case _:
                raise ModelError(f"the merge {merge!r} in tokenizer.json is not a pair of tokens")
    return merges


def _read_template_file(path: Path) -> str:
    try:
        template = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelError(f"{path.name} is not UTF-8 text: {error}") from error
    if not template:
        raise ModelError(f"{path.name} is empty")
    return template


def _read_templates(folder: Path, settings: Settings) -> dict[str, str]:
    """By name. The default is empty if there is none.

    As in transformers, chat_template.jinja puts aside all of tokenizer_config.json's. Of the other
    files, only that for tools is ever chosen without being asked for.
    """
    paths = {"default": folder / "chat_template.jinja"}
    paths |= {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    files = {
        name: _read_template_file(paths[name])
        for name in ("default", "tool_use")
        if name in paths and paths[name].exists()
    }
    if "default" in files:
        return files
    if isinstance(settings.fields.get("chat_template"), list):
        entries = settings.objects("chat_template")
        return {each.get("name", str): each.get("template", str) for each in entries} | files
    if "chat_template" not in settings:  # A multimodal checkpoint's processor may have it.
        settings = Settings.read(folder / "chat_template.json", optional=True)
    return {"default": settings.get("chat_template", str, "")} | files
