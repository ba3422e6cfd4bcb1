"""`reprieve doctor`, which checks a batch script, a command or a run folder."""
