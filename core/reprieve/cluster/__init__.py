"""Schedulers and clouds: which job this is, how long it has left, and how it is requeued.

A new built-in scheduler is a subclass of `scheduler.BaseScheduler` in a module of its own, which
`detect.py` then lists.
"""
