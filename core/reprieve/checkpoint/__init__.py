"""The run folder and its format: storage, manifests, commit, retention, the lock and the journal.

Nothing here communicates with other ranks, or imports torch.
"""
