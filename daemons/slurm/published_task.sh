# Follows task.sh. The node's first task starts the node's publisher. Each task then runs with its output
# in two named pipes, as the child of this shell.
#
# Slurm kills all that is left of a step when its last task ends, so something has to keep the end from
# Slurm until the output has left the node. A task epilog would cost a second for each task.
# No descriptor is opened under a number of our choice, because PMI hands the task one under any number.

# The task's PATH may lack the system's commands.
_sw_system() { PATH=/usr/bin:/bin:$PATH "$@" 2>/dev/null; }

_sw_tidy() {
    _sw_system rm -f "$_sw_own".*
    set -- "$_sw_dir"/*.go
    [[ -p $1 ]] || _sw_system rm -rf "$_sw_dir"
}

# Runs the publisher, which ends this shell once every task has its answer. If it does not get that far,
# the tasks are told to go on without it.
_sw_publish() {
    trap '' HUP INT QUIT TERM USR1 USR2 ALRM XCPU
    SLURM_STEPWIRE_LINK=$_sw_link "$_sw_python" -E -c "$_sw_boot" "$_sw_dir" "$_sw_identity"
    : >"$_sw_dir/off"
    for _sw_each in "$_sw_dir"/*.go; do [[ ! -p $_sw_each ]] || echo missing 1<>"$_sw_each"; done
}

# Named pipes are opened for both reading and writing, which never waits for another side. This shell's own
# stdout and stderr stay Slurm's meanwhile: the publisher opens them through /proc.
_sw_ask() {
    [[ ! -e $_sw_dir/off ]] || return
    echo "start $SLURM_PROCID $$ 0" >&"$_sw_requests"
    # A Python on a stalled file server must not hold the task up.
    read -r -t 20 -u "$_sw_answers" _sw_answer _sw_terminal || : >"$_sw_dir/off"
}

# Older shells cannot keep a child in the background from ignoring SIGINT.
((BASH_VERSINFO[0] * 100 + BASH_VERSINFO[1] >= 403)) && [[ $SLURM_GTIDS ]] || _sw_direct missing "$@"
[[ -d $_sw_dir ]] || _sw_system mkdir -m 700 "$_sw_dir"
[[ -O $_sw_dir && ! -L $_sw_dir ]] && _sw_system mkfifo "$_sw_own".{go,out,err} || _sw_direct pipes "$@"
if [[ ! -p $_sw_dir/requests ]] && _sw_system mkfifo "$_sw_dir/requests"; then
    (_sw_publish </dev/null >/dev/null 2>&1 &)
fi
_sw_answer=missing
if [[ -p $_sw_dir/requests ]]; then
    exec {_sw_requests}<>"$_sw_dir/requests" {_sw_answers}<>"$_sw_own.go"
    _sw_ask
    [[ $_sw_answer == publish ]] || exec {_sw_requests}>&- {_sw_answers}>&-
fi
[[ $_sw_answer == publish ]] || { _sw_tidy; _sw_direct missing "$@"; }
# From here on only the publisher and the task's guard can write answers, so if both go, reading ends.
exec {_sw_last_answer}<"$_sw_own.go" {_sw_answers}>&- >/dev/null 2>&1

# Under cgroup tracking Slurm signals this shell alone, and otherwise all of its family. A witness among
# its children tells the two apart: it names each signal that it gets, and repeats each line that it reads.
_sw_signals=({1..8} {10..16} 18 {20..31} {34..64})
coproc _sw_witness {
    for _sw_each in "${_sw_signals[@]}"; do trap "echo $_sw_each" "$_sw_each"; done
    while read -r _sw_each || (($? > 128)); do [[ ! $_sw_each ]] || echo "$_sw_each"; done
}
_sw_witness_pid=$!
_sw_hear_witness() {
    echo 0 >&"${_sw_witness[1]}" || return
    while read -r -t 2 -u "${_sw_witness[0]}" _sw_heard && ((_sw_heard)); do _sw_seen[_sw_heard]=1; done
}
_sw_pass_on() {
    _sw_woke=1
    [[ $_sw_task ]] || return
    # The sender may still be on its way through the family.
    ! read -r -t 0.02 -u "${_sw_witness[0]}" _sw_heard || _sw_seen[_sw_heard]=1
    _sw_hear_witness
    if [[ ${_sw_seen[$1]} ]]; then _sw_seen[$1]=; else kill -"$1" "$_sw_task"; fi
}
_sw_hear_witness

_sw_start() {
    trap : INT QUIT # or the command would inherit that they are ignored
    exec {_sw_requests}>&- {_sw_last_answer}<&- >"${_sw_terminal:-$_sw_own.out}" 2>"$_sw_own.err"
    export SLURM_TASK_PID=$BASHPID
    _sw_run "$@"
}
# `wait` cannot tell exit code 137 from SIGKILL, but the list of jobs can.
trap 'jobs -l >>"$_sw_own.jobs"' CHLD
_sw_start "$@" <&0 &
_sw_task=$! _sw_pid=$!
for _sw_each in "${_sw_signals[@]}"; do trap "_sw_pass_on $_sw_each" "$_sw_each"; done
exec </dev/null
while _sw_woke=; wait "$_sw_pid"; _sw_status=$?; [[ $_sw_woke ]]; do :; done
_sw_task= _sw_signal=0
trap - CHLD
if ((_sw_status > 128 && _sw_status <= 192)); then
    _sw_signal=$((_sw_status - 128))
    while read -r _ _sw_each _sw_how; do
        [[ $_sw_each != "$_sw_pid" || ${_sw_how%%  *} != *" $_sw_status" ]] || _sw_signal=0
    done <"$_sw_own.jobs"
fi

kill -KILL "$_sw_witness_pid" && wait "$_sw_witness_pid"
true >"$_sw_own.ended"
_sw_told_guard=$?
echo "end $SLURM_PROCID $_sw_status $_sw_signal" >&"$_sw_requests"
if ((_sw_told_guard == 0)); then
    while read -r -u "$_sw_last_answer" _; (($? > 128)); do :; done
else
    read -r -t 5 -u "$_sw_last_answer" _
fi
[[ ! -e $_sw_own.ended ]] || _sw_tidy
if ((_sw_signal)); then
    trap - "${_sw_signals[@]}"
    ulimit -c 0
    kill -"$_sw_signal" $$
    # Bash itself ignores SIGQUIT.
    ! _sw_each=$(_sw_system type -P kill) || exec "$_sw_each" -"$_sw_signal" $$
fi
exit "$_sw_status"
