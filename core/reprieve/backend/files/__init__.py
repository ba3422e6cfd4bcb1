"""Tensors into files and back: the built-in writers, and the bridge to a plugin's."""
