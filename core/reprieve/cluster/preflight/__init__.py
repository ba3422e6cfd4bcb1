"""Checks of the set-up that a starting guard and `reprieve doctor` both make."""
