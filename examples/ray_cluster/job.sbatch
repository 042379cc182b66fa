#!/bin/bash
#SBATCH --job-name=actors
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --array=0
#SBATCH --requeue
#SBATCH --output=slurm_out/actor_%j_%a.log
#STEPWIRE --forward-ray
set -eu
export RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0  # or Ray lingers for 30 s after the script

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
head=${HEAD_ADDRESS:-$(srun -N1 -n1 -w "${nodes[0]}" hostname --ip-address)}
port=$((6379 + SLURM_ARRAY_TASK_ID))
common=(--block --num-cpus=1 --object-store-memory=80000000 --disable-usage-stats)

srun -N1 -n1 -w "${nodes[0]}" ray start --head --port=$port --node-ip-address="$head" \
    --include-dashboard=false --resources='{"learner": 1}' "${common[@]}" &
until (exec 3<>"/dev/tcp/$head/$port") 2>/dev/null; do
    kill -0 $!
    sleep 0.2
done
srun -N1 -n1 -w "${nodes[1]}" ray start --address="$head:$port" --resources='{"simulator": 1}' "${common[@]}" &

python "$1" "$head:$port"
