"""Notices that the script, or the machine, is not what the run was started with.

A checkpoint records what the script *built*, before any restore. A later attempt compares that with
what it has built itself, and never with the saved values, which training has moved.
"""
