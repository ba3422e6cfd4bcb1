"""`reprieve drill`: a command undisturbed, then under faults, and what differs and why."""
