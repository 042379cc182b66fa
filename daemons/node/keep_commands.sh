{ _stepwire_flags=$-; set +fvx; } 2>/dev/null
# Bash reads this through BASH_ENV, after a login shell's profile and before the script. It keeps a folder of
# commands in force: a local job's STEPWIRE_COMMANDS, or the SLURM_STEPWIRE_COMMANDS of a real Slurm's job.
# STEPWIRE_BASH_ENV holds the user's own BASH_ENV.
# It turns -v off first, and on again only in its last command, or bash would print all of it.
{
    _stepwire_folder=${SLURM_STEPWIRE_COMMANDS-${STEPWIRE_COMMANDS-}}
    if [[ -d $_stepwire_folder ]]; then
        [[ ${PATH-} == "$_stepwire_folder":* ]] || PATH=$_stepwire_folder${PATH:+:$PATH}
        shopt -s checkhash # or no srun would be found once the folder is gone
        # For when the script sets PATH anew: bash then passes Slurm's commands over, and asks the handler.
        # That runs in the process that bash has made for the command, so $! is srun's own id. With a function
        # called srun it would be a subshell's, and a DEBUG trap would slow each command down.
        if [[ ${SLURM_STEPWIRE_HIDE-} || ! ${SLURM_STEPWIRE_COMMANDS-} ]] && ! declare -F command_not_found_handle >&2; then
            for _stepwire_path in "$_stepwire_folder"/*; do
                [[ $_stepwire_path == */stepwire ]] || EXECIGNORE=${EXECIGNORE:+$EXECIGNORE:}*bin/${_stepwire_path##*/}
            done
            printf -v _stepwire_path %q "$_stepwire_folder"
            eval 'command_not_found_handle() {
                { set +evx; } 2>/dev/null
                [[ ! $1 || ! -x '"$_stepwire_path"'/$1 ]] || exec '"$_stepwire_path"'/"$@"
                EXECIGNORE=
                ! type -P -- "$1" >/dev/null || exec -- "$@"
                echo "${BASH_SOURCE[1]:-$0}: line ${BASH_LINENO[0]}: $1: command not found" >&2
                exit 127
            }'
        fi
        # `exec srun` and `command -v srun` ask no handler, and a local job has no other srun to fall back on.
        # So a script that has those, and sets PATH anew, does get a trap, which refills bash's table of commands.
        # Under -v, bash would print it each time.
        if [[ ! ${SLURM_STEPWIRE_COMMANDS-} && $_stepwire_flags != *v* ]]; then
            _stepwire_text=${BASH_EXECUTION_STRING-}
            [[ $_stepwire_text || ! -f $0 || ! -r $0 ]] || _stepwire_text=$(<"$0")
            _stepwire_anew='(^|[^A-Z_])PATH=([^$[:space:]]*([[:space:];]|$)|[^[:space:]]*/usr/bin)'
            _stepwire_seeks='(exec|type|command|hash) +(-[a-zA-Z]+ +)*["'\'']?(s(run|batch|queue|cancel|control|acct|info|a[tl])|\$)'
            if [[ $_stepwire_text =~ $_stepwire_anew && $_stepwire_text =~ $_stepwire_seeks ]]; then
                _stepwire_text=
                for _stepwire_path in "$_stepwire_folder"/s*; do
                    printf -v _stepwire_text '%s${BASH_CMDS[%q]:=%q}' "$_stepwire_text" "${_stepwire_path##*/}" "$_stepwire_path"
                done
                trap "{ [[ $_stepwire_text && \$- != *v* ]] || trap - DEBUG; } 2>/dev/null" DEBUG
            fi
            unset _stepwire_text _stepwire_anew _stepwire_seeks
        fi
    fi
    if [[ ${STEPWIRE_BASH_ENV+set} ]]; then BASH_ENV=$STEPWIRE_BASH_ENV; else unset BASH_ENV; fi
    unset STEPWIRE_BASH_ENV SLURM_STEPWIRE_COMMANDS SLURM_STEPWIRE_HIDE _stepwire_folder _stepwire_path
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
