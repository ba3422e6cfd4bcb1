"""The run folder: commit, manifest, retention, ownership. Private: see `reprieve.__all__`."""
