"""Marks the metadata that the digest of a conversion leaves out (src/server/llama/added_keys.h).

A block's key covers its model's file. Conversions of version 1 lack the keys that are marked here,
none of which bears on KV. So a model has the same digest in both, and keeps its stored blocks.
"""

import gguf

_MARK = "kvkeep.added_keys"
_WITHOUT_BEARING_ON_KV = ("general.sampling.", "tokenizer.", "kvkeep.")
_NAMED_TEMPLATES = ("tokenizer.chat_template.", "tokenizer.chat_templates")
_OF_VERSION_1 = {
    "tokenizer.chat_template",
    *(f"tokenizer.ggml.{name}" for name in ("model", "pre", "tokens", "token_type")),
    *(f"tokenizer.ggml.{name}" for name in ("scores", "merges")),
    *(f"tokenizer.ggml.add_{name}" for name in ("space_prefix", "bos_token", "eos_token")),
    *(f"tokenizer.ggml.{x}_token_id" for x in ("bos", "unknown", "padding", "eos", "eot", "eom")),
}


def mark_added_keys(writer: gguf.GGUFWriter, *, has_template_files: bool) -> None:
    """Version 1 had named templates from tokenizer_config.json, and none from their own files."""
    added = [
        key
        for key in writer.kv_data[0]
        if key.startswith(_WITHOUT_BEARING_ON_KV)
        and key not in _OF_VERSION_1
        and (has_template_files or not key.startswith(_NAMED_TEMPLATES))
    ]
    if added:
        writer.add_array(_MARK, added)
