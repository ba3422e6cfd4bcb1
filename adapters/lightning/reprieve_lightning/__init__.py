"""Reprieve for Lightning's Trainer."""

from reprieve_lightning._callback import ReprieveCallback

__all__ = ["ReprieveCallback"]
