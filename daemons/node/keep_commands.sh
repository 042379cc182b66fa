# Bash reads this through BASH_ENV, after a login shell's profile and before the script. It keeps the
# commands in the folder STEPWIRE_COMMANDS in force. STEPWIRE_BASH_ENV holds the user's own BASH_ENV.
{
    _stepwire_flags=$- _stepwire_keep=
    set +fx
    if [[ -d ${STEPWIRE_COMMANDS-} ]]; then
        [[ ${PATH-} == "$STEPWIRE_COMMANDS":* ]] || PATH=$STEPWIRE_COMMANDS${PATH:+:$PATH}
        for _stepwire_path in "$STEPWIRE_COMMANDS"/*; do
            printf -v _stepwire_keep '%s${BASH_CMDS[%q]:=%q}' \
                "$_stepwire_keep" "${_stepwire_path##*/}" "$_stepwire_path"
        done
        # Setting PATH empties bash's table of commands, so it is filled again before each command.
        # A function would not do: in `srun ... &`, $! would be a subshell, which takes srun's signals.
        trap "{ [[ $_stepwire_keep ]]; } 2>/dev/null" DEBUG
    fi
    if [[ ${STEPWIRE_BASH_ENV+set} ]]; then BASH_ENV=$STEPWIRE_BASH_ENV; else unset BASH_ENV; fi
    [[ $_stepwire_flags != *f* ]] || set -f
    [[ $_stepwire_flags != *x* ]] || set -x
    unset STEPWIRE_BASH_ENV _stepwire_flags _stepwire_keep _stepwire_path
} 2>/dev/null
# Bash expands the name as a here-document would.
if { [[ ${BASH_ENV-} ]] && eval "_stepwire_path=\"${BASH_ENV//\"/\\\"}\"" && [[ -r $_stepwire_path ]]; } 2>/dev/null; then
    . "$_stepwire_path"
fi
{ unset _stepwire_path; } 2>/dev/null
