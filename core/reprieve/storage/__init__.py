"""Where a run's files lie: on a filesystem, or in an object store. Private."""
