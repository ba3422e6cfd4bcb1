"""Captures the training state for a save, and restores it in place after a load."""
