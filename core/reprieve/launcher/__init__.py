"""`reprieve run`, which starts the ranks of one node and restarts them after a crash or a hang."""
