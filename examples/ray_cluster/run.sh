#!/bin/bash
# A two-node Ray cluster in an array job, whose actors' output reaches the job's file while it runs.
# It needs `pip install ray`, and the commands `unshare` and `ip`.
#
# Ray contacts outside addresses as it starts, and `ray stop` kills every Ray that it can see. So this
# script moves into its own network and PID namespaces, with no route out, and starts a fabric there.
# On a cluster, `stepwire sbatch job.sbatch DRIVER.py` is all that you need. The driver gets Ray's address.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)

if [ $$ != 1 ]; then
    scratch=$(mktemp -d /tmp/ray.XXXX)  # short, as Ray keeps sockets in it
    trap 'rm -rf "$scratch"' EXIT
    echo '{}' >"$scratch/ray_bootstrap_config.yaml"  # keeps Ray from looking for a cloud's metadata
    env -i PATH="$PATH:/usr/sbin:/sbin" LC_ALL=C.UTF-8 HOME="$scratch" \
        STEPWIRE_BACKEND=local STEPWIRE_HOME="$scratch/fabric" RAY_TMPDIR="$scratch" \
        RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:8099 \
        unshare --map-root-user --net --pid --kill-child --mount-proc bash "$here/run.sh"
    exit
fi

if [ -n "$(ip -o link show up)" ]; then
    echo "run.sh: this is not a fresh network namespace; start the script from a shell" >&2
    exit 1
fi
ip link set lo up
ip address add 192.0.2.1/32 dev lo  # Ray wants a head address other than 127.0.0.1
python -m http.server --bind 127.0.0.1 --directory "$HOME" 8099 >/dev/null 2>&1 &  # takes Ray's usage report
ray get-auth-token --generate >/dev/null 2>&1  # into the scratch home, for this cluster only

stepwire up --nodes 2 --cpus 2 >/dev/null
trap 'stepwire down >/dev/null' EXIT
eval "$(stepwire env)"
job=$(HEAD_ADDRESS=192.0.2.1 sbatch --parsable "$here/job.sbatch" "$here/actors.py")
log=slurm_out/actor_${job}_0.log

until grep -qs 'the driver waits' "$log" && grep -q 'Fatal Python error' "$log"; do
    if [ -z "$(squeue -h -j "$job")" ] || [ $SECONDS -gt 150 ]; then
        cat "$log" >&2
        exit 1
    fi
    if grep -qs 'simulator step 2' "$log"; then touch "slurm_out/crash_$job"; fi
    sleep 0.2
done
echo "The job is $(squeue -h -j "$job" -o %T), and $log has:"
grep -E '^n[12]:(Learner|Simulator)' "$log" | grep -E 'step|Fatal|crash'
touch "slurm_out/finish_$job"
while [ -n "$(squeue -h -j "$job")" ]; do sleep 0.2; done
echo "The job is $(sacct -nXP -j "$job" -o State)."
