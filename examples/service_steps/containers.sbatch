#!/bin/bash
#SBATCH --job-name=services
#SBATCH --nodes=16
#SBATCH --ntasks-per-node=1
#SBATCH --time=10:00
#SBATCH --output=services-%j.log
# One container on each node, from the image $1. The twelfth node hangs while it joins the others.
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
for node in "${nodes[@]}"; do
    srun --overlap --nodes=1 --ntasks=1 -w "$node" --container-image="$1" sh -c '
        echo "$SLURMD_NODENAME: joining the cluster"
        [ "$SLURMD_NODENAME" != "$0" ] || sleep 600
        echo "$SLURMD_NODENAME: service is up"
        exec sleep 600' "${nodes[11]}" &
done
wait
