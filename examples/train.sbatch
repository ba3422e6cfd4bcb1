#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# The warning comes at least 120 s before the time limit, but a preemption may leave less time.
export REPRIEVE_GRACE=30s

# Slurm sends its signals to job steps and not to this shell, so Python must run under srun.
srun python examples/train.py "runs/job-$SLURM_JOB_ID" "$@"
