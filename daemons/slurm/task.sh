# What a real srun starts as each task, after start_python.sh: LIBRARIES PYTHON CODE COMMAND...
#
# CODE runs publisher_start.py and then becomes task_parent.py. Where that cannot be, it becomes the command itself, whose
# output then takes Slurm's own path.
_sw_libraries=$1 _sw_python=$2 _sw_code=$3
shift 3
_sw_nodes=$SLURM_STEP_NUM_NODES _sw_index=$SLURM_NODEID _sw_tasks=$SLURM_GTIDS _sw_node=$SLURMD_NODENAME
if [ -n "$SPUR_JOB_ID" ]; then
    # Spur tells a task neither its node nor its neighbours, so each has a publisher of its own.
    _sw_nodes=$SLURM_STEP_NUM_TASKS _sw_index=${SLURM_PROCID:-$SPUR_PROCID}
    _sw_tasks=$_sw_index
    read -r _sw_node </proc/sys/kernel/hostname
fi
_sw_socket=$SLURM_STEPWIRE_SOCKET-$_sw_index _sw_marks=$SLURM_STEPWIRE_MARKS
_sw_identity="$SLURM_JOB_ID $SLURM_STEP_ID ${SLURM_RESTART_COUNT:-0} $_sw_nodes $SLURM_STEP_NUM_TASKS"
_sw_identity="$_sw_identity $_sw_index $SLURM_ARRAY_JOB_ID $SLURM_ARRAY_TASK_ID $_sw_tasks $_sw_node"

# Undoes what our own flags did to the environment.
[ -z "$SLURM_STEPWIRE_JOB_NAME" ] || export SLURM_JOB_NAME="$SLURM_STEPWIRE_JOB_NAME"
if [ -n "$SLURM_STEPWIRE_LABELIO" ]; then export SLURM_LABELIO="$SLURM_STEPWIRE_LABELIO"; else unset SLURM_LABELIO; fi
unset SLURM_STEPWIRE_SOCKET SLURM_STEPWIRE_MARKS SLURM_STEPWIRE_JOB_NAME SLURM_STEPWIRE_LABELIO

# The first Python also proves that the second will run. After the exec, a failure would be the task's.
_sw_run() { _sw_become "$_sw_libraries" "$_sw_python" -E -S -c "$_sw_code" "$@"; }
_sw_why=missing
if [ -z "$_sw_tasks" ]; then
    :
elif (_sw_run publisher_start "$_sw_socket" "$_sw_identity" "$PPID") </dev/null >/dev/null 2>&1; then
    _sw_run task_parent "$_sw_socket" "$_sw_identity" "$_sw_marks" "$@"
elif [ $? = 4 ]; then
    _sw_why=pipes
fi
unset SLURM_STEPWIRE_LINK SLURM_STEPWIRE_RAY

# See marks.py.
[ -z "$_sw_marks" ] || { printf '\036H%s %s\037\n\034\n' "$_sw_why" "$_sw_identity"; printf '\034\n' >&2; }

# Like Slurm, looks along PATH and then here, and exits with the errno.
_sw_errno=
case $1 in
.*) _sw_name=$1 && shift && set -- "$PWD/$_sw_name" "$@" ;;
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
