# What a real srun starts as each task: PYTHON BOOTSTRAP COMMAND...
#
# This much is for any sh, and leaves the output on Slurm's path. For a step with publishers, bash goes on
# with published_task.sh.
_sw_python=$1 _sw_boot=$2
shift 2
_sw_dir=$SLURM_STEPWIRE_FOLDER-$SLURM_NODEID
_sw_own=$_sw_dir/$SLURM_PROCID
_sw_link=$SLURM_STEPWIRE_LINK _sw_marks=$SLURM_STEPWIRE_MARKS
_sw_identity="$SLURM_JOB_ID $SLURM_STEP_ID ${SLURM_RESTART_COUNT:-0} $SLURM_STEP_NUM_NODES $SLURM_STEP_NUM_TASKS"
_sw_identity="$_sw_identity $SLURM_NODEID $SLURM_ARRAY_JOB_ID $SLURM_ARRAY_TASK_ID $SLURM_GTIDS $SLURMD_NODENAME"

# Undoes what our own flags did to the environment.
[ -z "$SLURM_STEPWIRE_JOB_NAME" ] || export SLURM_JOB_NAME="$SLURM_STEPWIRE_JOB_NAME"
if [ -n "$SLURM_STEPWIRE_LABELIO" ]; then export SLURM_LABELIO="$SLURM_STEPWIRE_LABELIO"; else unset SLURM_LABELIO; fi
unset SLURM_STEPWIRE_FOLDER SLURM_STEPWIRE_LINK SLURM_STEPWIRE_MARKS SLURM_STEPWIRE_JOB_NAME SLURM_STEPWIRE_LABELIO

# Like Slurm, looks along PATH and then here, and exits with the errno.
_sw_run() {
    _sw_errno=
    case $1 in
    */*) ;;
    *) command -v -- "$1" >/dev/null || { [ -e "$1" ] && _sw_name=$1 && shift && set -- "./$_sw_name" "$@"; } || _sw_errno=2 ;;
    esac
    case $1 in
    */*) if [ ! -e "$1" ]; then _sw_errno=2; elif [ -d "$1" ] || [ ! -x "$1" ]; then _sw_errno=13; fi ;;
    esac
    case $_sw_errno in
    2) printf 'stepwire: error: execve(): %s: No such file or directory\n' "$1" >&2; exit 2 ;;
    13) printf 'stepwire: error: execve(): %s: Permission denied\n' "$1" >&2; exit 13 ;;
    esac
    exec "$@"
}

# WHY COMMAND...: becomes the command, after the marks of slurm_path.py if srun reads Slurm's path.
_sw_direct() {
    [ -z "$_sw_marks" ] || { printf '\036H%s %s\037\n\034\n' "$1" "$_sw_identity"; printf '\034\n' >&2; }
    shift
    _sw_run "$@"
}

[ -n "$_sw_link" ] || _sw_direct chosen "$@"
