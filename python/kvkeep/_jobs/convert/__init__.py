"""Converts a safetensors checkpoint to GGUF, if its model is of one of the `families`."""

# Part of every kept conversion's name. Raise it when the same checkpoint would convert differently.
VERSION = 2
