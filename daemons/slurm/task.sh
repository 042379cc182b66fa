# What a real srun starts as each task: PYTHON BOOTSTRAP COMMAND...
#
# This shell becomes the command, so that Slurm signals it and sees its end as it would without us. Before
# that, the node's first task starts the node's publisher, and each task puts its output in two named pipes.
# No descriptor is opened under a number of our choice, because PMI hands the task one under any number.
_sw_python=$1 _sw_boot=$2
shift 2
_sw_dir=$SLURM_STEPWIRE_FOLDER-$SLURM_NODEID
_sw_own=$_sw_dir/$SLURM_PROCID
_sw_link=$SLURM_STEPWIRE_LINK _sw_marks=$SLURM_STEPWIRE_MARKS _sw_scripts=$SLURM_STEPWIRE_SCRIPTS
_sw_identity="$SLURM_JOB_ID $SLURM_STEP_ID ${SLURM_RESTART_COUNT:-0} $SLURM_STEP_NUM_NODES $SLURM_STEP_NUM_TASKS"
_sw_identity="$_sw_identity $SLURM_NODEID $SLURM_ARRAY_JOB_ID $SLURM_ARRAY_TASK_ID $SLURM_GTIDS $SLURMD_NODENAME"

# Undoes what our own flags did to the environment.
[ -z "$SLURM_STEPWIRE_JOB_NAME" ] || export SLURM_JOB_NAME="$SLURM_STEPWIRE_JOB_NAME"
if [ -n "$SLURM_STEPWIRE_LABELIO" ]; then export SLURM_LABELIO="$SLURM_STEPWIRE_LABELIO"; else unset SLURM_LABELIO; fi
if [ -n "$SLURM_STEPWIRE_EPILOG" ]; then export SLURM_TASK_EPILOG="$SLURM_STEPWIRE_EPILOG"; else unset SLURM_TASK_EPILOG; fi
unset SLURM_STEPWIRE_FOLDER SLURM_STEPWIRE_LINK SLURM_STEPWIRE_MARKS SLURM_STEPWIRE_SCRIPTS
unset SLURM_STEPWIRE_JOB_NAME SLURM_STEPWIRE_LABELIO SLURM_STEPWIRE_EPILOG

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

# WHY COMMAND...: leaves the output on Slurm's path, with the marks of slurm_path.py if srun reads that.
_sw_direct() {
    [ -z "$_sw_marks" ] || { printf '\036H%s %s\037\n\034\n' "$1" "$_sw_identity"; printf '\034\n' >&2; }
    shift
    _sw_run "$@"
}

# Runs the publisher, which ends this shell once every task has its answer. If it does not get that far,
# the tasks are told to go on without it.
_sw_publish() {
    trap '' HUP INT QUIT TERM USR1 USR2 ALRM XCPU
    SLURM_STEPWIRE_LINK=$_sw_link "$_sw_python" -E -c "$_sw_boot" "$_sw_dir" "$_sw_identity"
    : >"$_sw_dir/off"
    for _sw_each in "$_sw_dir"/*.go; do [ ! -p "$_sw_each" ] || echo missing 1<>"$_sw_each"; done
}

# Prints the publisher's answer. Its two pipes are opened for reading and writing, which never waits for
# another side.
_sw_ask() {
    _sw_answer=missing
    {
        if [ ! -e "$_sw_dir/off" ]; then
            echo "start $SLURM_PROCID $$"
            # A Python on a stalled file server must not hold the task up. Only bash can wait with a limit.
            read -r ${BASH_VERSION:+-t 20} _sw_answer _sw_terminal || { _sw_answer=missing; : >"$_sw_dir/off"; }
        fi
    } 1<>"$_sw_dir/requests" 0<>"$_sw_own.go"
    echo "$_sw_answer $_sw_terminal"
}

[ -n "$_sw_link" ] || _sw_direct chosen "$@"
# Without our epilog, Slurm would kill the publisher before it has passed on the tasks' last output.
[ -x "$_sw_scripts/epilog.sh" ] && [ -n "$SLURM_GTIDS" ] || _sw_direct missing "$@"
# The task's PATH may lack the system's commands. The last one succeeds for the node's first task only.
_sw_first=$(
    exec 2>/dev/null
    PATH=/usr/bin:/bin:$PATH
    [ -d "$_sw_dir" ] || mkdir -m 700 "$_sw_dir"
    [ -O "$_sw_dir" ] && [ ! -L "$_sw_dir" ] && mkfifo "$_sw_own.go" "$_sw_own.out" "$_sw_own.err" || exit
    if [ ! -p "$_sw_dir/requests" ] && mkfifo "$_sw_dir/requests"; then echo yes; else echo no; fi
)
[ -n "$_sw_first" ] && [ -p "$_sw_dir/requests" ] || _sw_direct pipes "$@"
# The subshell keeps the publisher from being a child of the task.
[ "$_sw_first" = no ] || (_sw_publish </dev/null >/dev/null 2>&1 &)
# A subshell again: the publisher opens this shell's own output, which must be Slurm's meanwhile.
_sw_reply=$(_sw_ask)
[ "${_sw_reply%% *}" = publish ] || _sw_direct "${_sw_reply%% *}" "$@"
_sw_terminal=${_sw_reply#* }
# Opening a pipe for both ways first keeps the second opening from waiting, should the reader be gone.
exec 1<>"$_sw_own.out" 2<>"$_sw_own.err" >"${_sw_terminal:-$_sw_own.out}" 2>"$_sw_own.err"
_sw_run "$@"
