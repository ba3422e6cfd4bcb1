"""Keeps one Weights & Biases run over all attempts. In this package, "run" means wandb's run.

plugin.py           The hooks.
run_manager.py      Opens, adopts and finishes the run in one attempt.
run_id.py           Remembers the run's id, and hands it to `wandb.init`.
step_axis.py        Lets a resumed job log a step for the second time.
api_key.py          Finds out whether wandb will find an API key.
private_api.py      All use of wandb's private API.
transaction_log.py  Reads the `.wandb` file in which wandb records a run.
"""
