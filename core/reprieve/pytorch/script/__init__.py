"""Looks at the script's own frames, to name what a resume would lose and no state can reach."""
