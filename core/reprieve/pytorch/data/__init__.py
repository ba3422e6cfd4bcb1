"""Resumable data loaders and epochs.

A *pass* is one iteration over a loader, and its *position* is the number of batches that it has
delivered. From the top down:

    progress.py   `Progress` knows the run's epoch, and holds all of its loaders.
    loader.py     `Loader` is what `run.loader` returns. It ties the script's loops to passes.
    passes.py     `PassTracker` counts the passes and the position of one loader, and saves them.
    source.py     A `Source` yields any pass from any position. `dispatch.py` picks one of the four
                  kinds: `map_style.py`, `iterable.py`, `accelerate.py` and `fabric.py`.

`rebatch.py` and `reshard.py` convert a position for another batch size or world size. `identity.py`
notices another dataset or split, and `key_digest.py` and `content.py` another order.
`sampler.py` repeats a sampler's order, and `library_order.py` and `stateful_order.py` restore what
training has changed in it. `attribute_state.py` takes snapshots of the attributes of samplers,
streams and datasets, and `attribute_history.py` keeps those that a resume builds batches from.
`worker_drift.py` and `prefetching.py` warn of what is out of reach.

Two things in this package are part of the checkpoint format, and are marked where they occur: the
keys of every saved dict, and the arguments of every call of `seeding.derive`. Changing an argument
raises no error. It gives other batches to a run that an earlier release began.
"""
