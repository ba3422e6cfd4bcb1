"""Where notices come from. Private: see `reprieve.__all__`."""
