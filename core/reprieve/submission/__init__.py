"""What `reprieve submit` writes. Private: see `reprieve.__all__`."""
