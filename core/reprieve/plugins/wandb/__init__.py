"""Keeps one Weights & Biases run over all attempts."""
