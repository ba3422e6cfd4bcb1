"""One attempt of a guarded job. Nothing here imports torch."""
