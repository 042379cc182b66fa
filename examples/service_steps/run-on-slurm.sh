#!/bin/bash
# run-on-slurm.sh IMAGE: sixteen containers on a real Slurm with Pyxis. `why` names the one that hangs.
# The image needs only the `sh` and `sleep` that the services are made of.
set -euo pipefail
export STEPWIRE_BACKEND=slurm  # so that the id which the real scancel gets is one of Slurm's

job=$(stepwire sbatch --parsable "$(dirname "$0")/containers.sbatch" "${1:?name a container image}")
trap 'scancel "$job"' EXIT
echo "$(grep -cm15 'service is up' < <(stepwire logs -f "$job")) services of job $job are up."
sleep 3 # a shorter silence is not taken for a hang
stepwire why "$job"
