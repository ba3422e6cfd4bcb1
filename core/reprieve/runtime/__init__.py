"""One attempt of a guarded job, from its start to its exit. Nothing here imports torch.

The life of a preemption reads in this order:

    ../machine.py   The five states, and what decides between them.
    signals.py      A signal becomes a notice.
    notices.py      The notice starts the deadline, and reaches every rank.
    driver.py       The training thread comes to the agreed safe point, and saves.
    shutdown.py     One rank records the end and asks for a requeue. Then all ranks exit.
    watchdog.py     If the training thread does not get there in time, this ends the attempt.

Two steps of that story have algorithms of their own. `agreement.py` picks the safe point. The save
goes from `checkpointer.py` through `save.py`, in which all ranks write, to `checkpoint/commit.py`.

`startup.py` builds these parts and joins them together.
"""
