"""`reprieve run`. Private: see `reprieve.__all__`."""
