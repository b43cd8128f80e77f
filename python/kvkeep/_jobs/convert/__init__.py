"""Converts a safetensors checkpoint of the Llama, Qwen2 or Qwen3 family to GGUF."""

# Part of every kept conversion's name. Raise it when the same checkpoint would convert differently.
VERSION = 2
