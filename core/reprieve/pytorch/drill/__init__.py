"""What a guard records while it runs under `reprieve drill`."""
