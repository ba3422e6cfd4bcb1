"""Seeded faults at random moments, over all adapters and one to four ranks."""
