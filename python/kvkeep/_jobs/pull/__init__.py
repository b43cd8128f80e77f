"""Turns a model's name into a GGUF file on this machine."""
