"""The `reprieve` command. `main.py` has the group, and each subcommand is beside its own code."""

# Installed scripts name `reprieve.cli:main`, so that name is the group and not its module.
from reprieve.cli.main import main

__all__ = ["main"]
