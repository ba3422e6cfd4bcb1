"""The only part of the core that imports torch. Private: adapters are its only callers."""
