"""Moves tensors to and from the files of a checkpoint."""
