# What a real srun starts as each task: PYTHON BOOTSTRAP COMMAND...
#
# The node's first task starts its one publisher. Every task then runs the command with its output in
# two named pipes, and ends as the command did once the publisher has all of that output: Slurm kills
# whatever is left when the tasks are gone.
# No descriptor stays open here, because PMI hands one to the task under a number of its choice.
_sw_python=$1 _sw_boot=$2
shift 2
_sw_dir=${STEPWIRE_RUNTIME_DIR:-/tmp}/stepwire-$SLURM_STEPWIRE_TOKEN-$SLURM_NODEID
_sw_own=$_sw_dir/$SLURM_PROCID
_sw_link=$SLURM_STEPWIRE_LINK
[ -z "$SLURM_STEPWIRE_JOB_NAME" ] || export SLURM_JOB_NAME="$SLURM_STEPWIRE_JOB_NAME"
unset SLURM_STEPWIRE_TOKEN SLURM_STEPWIRE_LINK SLURM_STEPWIRE_JOB_NAME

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

_sw_publish() {
    trap '' HUP INT QUIT TERM USR1 USR2 ALRM XCPU
    for _sw_each in "$_sw_python" python3; do
        command -v -- "$_sw_each" >/dev/null || continue
        SLURM_STEPWIRE_LINK=$_sw_link "$_sw_each" -E -c "$_sw_boot" "$_sw_dir" && return
        [ -e "$_sw_dir/began" ] || continue
        # It has died. No task may go on waiting for its answer.
        : >"$_sw_dir/off"
        for _sw_each in "$_sw_dir"/*.go; do echo direct 1<>"$_sw_each"; done
        return
    done
    echo "stepwire: warning: Stepwire cannot be started on $SLURMD_NODENAME, whose output takes Slurm's own path" >&2
    exec >/dev/null 2>&1
    _sw_left=$SLURM_GTIDS,
    while [ -n "$_sw_left" ] && read -r _ _sw_task _; do
        echo direct 1<>"$_sw_dir/$_sw_task.go"
        _sw_left=${_sw_left#*,}
    done 0<>"$_sw_dir/requests"
    rm -rf "$_sw_dir"
}

# A trapped signal interrupts `read`; the end of the pipe means that the publisher is gone.
_sw_ask() {
    [ ! -e "$_sw_dir/off" ] || return
    echo "$*"
    until _sw_woke=; read -r _sw_answer _sw_value; do [ -n "$_sw_woke" ] || return; done
}

mkdir -m 700 "$_sw_dir" 2>/dev/null
if [ -z "$_sw_link" ] || [ -z "$SLURM_GTIDS" ] || [ ! -O "$_sw_dir" ] || [ -L "$_sw_dir" ] ||
    ! mkfifo "$_sw_own.go" "$_sw_own.out" "$_sw_own.err" 2>/dev/null; then
    echo "stepwire: warning: cannot set up pipes in ${_sw_dir%/*} on $SLURMD_NODENAME, whose output takes Slurm's own path" >&2
    _sw_run "$@"
fi
if mkfifo "$_sw_dir/requests" 2>/dev/null; then (_sw_publish &); fi
_sw_ask start "$SLURM_PROCID" $$ 1<>"$_sw_dir/requests" 0<>"$_sw_own.go"
case $_sw_answer in
publish) ;;
abort) exit 1 ;;
*) _sw_run "$@" ;;
esac

trap _sw_woke=1 HUP INT QUIT TERM USR1 USR2 ALRM XCPU
# An exit code cannot tell 137 from SIGKILL, but the shell's own remark on a killed child can.
{ (exec >"${_sw_value:-$_sw_own.out}" 2>"$_sw_own.err"; export SLURM_TASK_PID="${BASHPID:-$SLURM_TASK_PID}"; _sw_run "$@"); } 2>"$_sw_own.said"
_sw_status=$? _sw_answer=
_sw_ask exit "$SLURM_PROCID" $_sw_status 1<>"$_sw_dir/requests" 0<>"$_sw_own.go" 0<"$_sw_own.go"
if [ "$_sw_answer" = signal ]; then
    trap - HUP INT QUIT TERM USR1 USR2 ALRM XCPU
    ulimit -c 0
    kill -"$_sw_value" $$
fi
exit $_sw_status
