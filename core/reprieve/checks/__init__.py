"""What `reprieve doctor` and a starting guard look for. Private: see `reprieve.__all__`."""
