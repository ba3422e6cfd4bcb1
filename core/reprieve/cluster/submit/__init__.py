"""The batch scripts and manifests that `reprieve submit` writes."""
