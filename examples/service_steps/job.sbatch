#!/bin/bash
#SBATCH --job-name=services
#SBATCH --nodes=16
#SBATCH --ntasks-per-node=1
#SBATCH --time=10:00
#SBATCH --output=services-%j.log
# One service on each node, each in a step of its own. None ever exits: the job ends by cancelling itself.
set -euo pipefail

for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
    srun --overlap --nodes=1 --ntasks=1 -w "$node" bash -c '
        echo "$SLURMD_NODENAME: service is up"
        echo "$SLURMD_NODENAME: no work yet" >&2
        exec sleep infinity' &
done

until [ -e "stop-$SLURM_JOB_ID" ]; do sleep 0.2; done
echo "stopping $SLURM_JOB_NUM_NODES services"
scancel "$SLURM_JOB_ID"
wait
