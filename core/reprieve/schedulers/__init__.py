"""Job identity and requeue, one file per scheduler. Private: see `reprieve.__all__`."""
