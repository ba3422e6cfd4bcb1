"""Resumable data loaders and epochs."""
