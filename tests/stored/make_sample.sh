#!/usr/bin/env bash
# Writes a small state folder to $1, for a release that changes a stored format. Earlier samples stay.
# Needs root. Namespaces and an empty environment keep this machine out of the sample.
set -euo pipefail
if [[ ${2:-} != inside ]]; then
    exec env -i PATH="$(dirname "$(command -v stepwire)"):/usr/bin:/bin" \
        unshare -unpf --mount-proc bash "$0" "$(realpath -m "$1")" inside
fi
hostname sample
ip link set lo up
export STEPWIRE_HOME=/tmp/sample-home STEPWIRE_STEP_QUOTA=1M
stepwire=$(command -v stepwire)
rm -rf "$STEPWIRE_HOME"
cd /
run() { env -u OLDPWD -u _ PATH=/usr/bin:/bin "$stepwire" "$@"; }

run up --nodes 2 --listen 127.0.0.1
run key viewer colleague -o "$STEPWIRE_HOME/colleague.key"
run srun -J ended -N2 --forward-files "$STEPWIRE_HOME-*.log" sh -c '
    printf "task $SLURM_PROCID \377\n"; echo oops >&2
    [ $SLURM_PROCID = 0 ] || { echo forwarded >$STEPWIRE_HOME-worker.log; exit 3; }' >/dev/null 2>&1 || true
run sbatch -J running -o /dev/null --wrap 'echo before the crash; sleep 600'
run sbatch -J queued -o /dev/null -d afterany:1002 --wrap 'echo after the upgrade'
until run logs 1002 | grep -q crash; do sleep 0.1; done
sleep 1

kill -STOP -1 # every other process of this namespace
rm -f "$STEPWIRE_HOME"-*.log "$STEPWIRE_HOME/daemons.log"
mv "$STEPWIRE_HOME" "$1"
