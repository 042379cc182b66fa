#!/bin/bash
# On a real Slurm: a job is warned of its time limit, saves a checkpoint, requeues itself and resumes.
# One viewer follows both attempts.
set -euo pipefail
export STEPWIRE_BACKEND=slurm  # so that the id which the real scancel gets is one of Slurm's
here=$(cd "$(dirname "$0")" && pwd)

job=$(stepwire sbatch --parsable --signal=USR1@60 --requeue "$here/job.sh" "$here/train.py")
trap 'scancel --quiet "$job"' EXIT
stepwire logs -f "$job" &
viewer=$!

# Slurm would send the signal after nine minutes, and start the job again after two more. We hurry both.
until grep -qs '^step 5 ' "train-$job.log"; do sleep 0.2; done
scancel --signal=USR1 "$job"
until [ "$(squeue -h -j "$job" -o %T)" = PENDING ]; do sleep 2; done
scontrol update jobid="$job" starttime=now

wait "$viewer"
stepwire verify "$job"
