#!/bin/bash
# Sixteen steps that never end, and whose lines are in the job's output file while they run.
# They run on a local fabric of their own, also where there is a Slurm.
set -euo pipefail

STEPWIRE_HOME=$(mktemp -d)
export STEPWIRE_HOME STEPWIRE_BACKEND=local
trap 'stepwire down >/dev/null; rm -rf "$STEPWIRE_HOME"' EXIT
stepwire up --nodes 16 --cpus 1 >/dev/null
eval "$(stepwire env)"

job=$(sbatch --parsable "$(dirname "$0")/job.sbatch")
log=services-$job.log
until [ "$(grep -cs 'no work yet' "$log")" = 16 ]; do
    [ -n "$(squeue -h -j "$job")" ]
    sleep 0.2
done
echo "The job is $(squeue -h -j "$job" -o %T), and $(grep -c 'is up' "$log") services have written to $log."
stepwire why "$job"

touch "stop-$job"
while [ -n "$(squeue -h -j "$job")" ]; do sleep 0.2; done
tail -n 1 "$log"
