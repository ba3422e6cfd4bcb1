"""Loaders whose order and randomness follow from the seed, the pass and the position."""
