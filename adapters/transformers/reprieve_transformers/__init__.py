"""Reprieve for the Trainer of transformers, and its subclasses."""

import importlib.util

from reprieve.errors import missing_extra

if importlib.util.find_spec("transformers") is None:
    raise missing_extra("transformers")

from reprieve_transformers._attach import attach

__all__ = ["attach"]
