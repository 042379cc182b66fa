{ _stepwire_flags=$-; set +fvx; } 2>/dev/null
# Bash reads this through BASH_ENV, after a login shell's profile and before the script. It keeps the
# commands in the folder STEPWIRE_COMMANDS in force. STEPWIRE_BASH_ENV holds the user's own BASH_ENV.
# It turns -v off first, and on again only in its last command, or bash would print all of it.
{
    _stepwire_keep=
    if [[ -d ${STEPWIRE_COMMANDS-} ]]; then
        [[ ${PATH-} == "$STEPWIRE_COMMANDS":* ]] || PATH=$STEPWIRE_COMMANDS${PATH:+:$PATH}
        for _stepwire_path in "$STEPWIRE_COMMANDS"/*; do
            printf -v _stepwire_keep '%s${BASH_CMDS[%q]:=%q}' \
                "$_stepwire_keep" "${_stepwire_path##*/}" "$_stepwire_path"
        done
        shopt -s checkhash # or no srun would be found once the job has cleaned /tmp
        # Setting PATH empties bash's table of commands, so it is filled again before each command.
        # A function would not do: in `srun ... &`, $! would be a subshell, which takes srun's signals.
        # Under -v, which batch_hook.sh may have put aside, bash would print the trap each time.
        [[ $_stepwire_flags${_sw_flags-} == *v* ]] ||
            trap "{ [[ $_stepwire_keep && \$- != *v* ]] || trap - DEBUG; } 2>/dev/null" DEBUG
    fi
    if [[ ${STEPWIRE_BASH_ENV+set} ]]; then BASH_ENV=$STEPWIRE_BASH_ENV; else unset BASH_ENV; fi
    unset STEPWIRE_BASH_ENV _stepwire_keep _stepwire_path
} 2>/dev/null
{
    {
        [[ $_stepwire_flags != *f* ]] || set -f
        [[ $_stepwire_flags != *v* ]] || set -v
        [[ $_stepwire_flags != *x* ]] || set -x
        unset _stepwire_flags
    } 2>/dev/null
    # Bash expands the name as a here-document would.
    if { [[ ${BASH_ENV-} ]] && eval "_stepwire_path=\"${BASH_ENV//\"/\\\"}\"" && [[ -r $_stepwire_path ]]; } 2>/dev/null; then
        . "$_stepwire_path"
    fi
    { unset _stepwire_path; } 2>/dev/null
}
