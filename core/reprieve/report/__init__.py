"""What a run's journal adds up to, as figures and as a page."""
