"""`reprieve drill`, which interrupts a script and compares it with an undisturbed run."""
