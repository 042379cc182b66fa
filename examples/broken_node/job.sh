#!/bin/bash
#SBATCH --nodes 2
#STEPWIRE --on-failure requeue
# BROKEN_NODE=n2 stepwire sbatch job.sh train.py
export MASTER_ADDR=${MASTER_ADDR:-$(hostname)} MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
srun python "$1"
