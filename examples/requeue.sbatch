#!/bin/bash
# Trains for as long as it takes, in jobs that fit the time limit:
#
#     sbatch examples/requeue.sbatch python train.py
#
# The script needs a run_dir. For GPUs, add --gpus-per-node and a task for each GPU.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Two minutes before the limit Slurm signals the workers. They save, and exit with 143.
srun "$@"
status=$?
if [ "$status" -eq 143 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
