"""The commands that examine a job or a run: doctor, drill and report."""
