"""The batch scripts and manifests that `reprieve submit` writes.

`cli/submit.py` checks the command line and builds a `request.Request`. Then `slurm.script` or
`kubernetes.manifest` turns that into text.
"""
