"""The run folder and its format: storage, manifests, commit, retention, the lock and the journal.

Nothing here knows of other ranks, or imports torch.
"""
