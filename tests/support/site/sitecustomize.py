"""Run by each new interpreter of the tests, a fifth of whose imports would go to collections."""

import gc

gc.set_threshold(50_000)
