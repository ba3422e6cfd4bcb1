"""Schedulers and clouds: which job this is, how long it has left, and how it is requeued.

    scheduler.py        `BaseScheduler`, which is all that the rest of Reprieve asks of a scheduler.
    detect.py           Picks the scheduler that this process runs under.
    slurm.py, lsf.py, pbs.py, kubernetes.py, submitit.py
                        One built-in scheduler each.
    commands.py         Runs a scheduler's commands, and reads its variables and its times.
    sbatch.py, hostlist.py, slurm_record.py
                        Slurm's formats: batch scripts, durations, node lists and a job's record.
    requeue.py          Decides whether a job gets another attempt, whatever the scheduler.
    clouds/             Notices from the metadata services of AWS, GCP and Azure.
    parent_launcher.py  The launcher above this process, and its kill timer.
    worker_status.py    The shared memory through which `reprieve run` sees a worker.
    preflight/          Checks of the set-up, for a starting guard and for `reprieve doctor`.
    submit/             The batch scripts and manifests that `reprieve submit` writes.
    stop_status.py      The exit statuses that those scripts and manifests take for a stop.

To add a built-in scheduler, for which `lsf.py` is a short example:

1. Write a module here with a subclass of `BaseScheduler`. That class says what to override.
2. Give the module a function `find(environ)`, which returns the scheduler with its `Job`, or None
   if the variables do not describe such a job.
3. Call that function in `detect._find_built_in`.
4. Optionally, add its variables to `preflight/filesystem.py`, and its batch script to `submit/`.

A site can also add a scheduler without changing Reprieve, with the hooks `reprieve_scheduler` and
`reprieve_requeue` of `reprieve.hooks`.
"""
