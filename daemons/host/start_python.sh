# _sw_become LIBRARIES PROGRAM...: a shell gives way to our Python, with LIBRARIES as LD_LIBRARY_PATH.
#
# A job's own libraries may not suit that Python, as after `module purge`, and bash changes SHELLOPTS, PS1 and
# more. So what the shell was given goes along in a pipe, for `given_environment` in stand_in.py.
# That takes bash 4.4. Any other shell passes its environment on as it is.
_sw_become() {
    if [ -n "$BASH" ] && mapfile -d '' _sw_given </proc/self/environ &&
        eval '_sw_given=("${_sw_given[@]/#SLURM_STEPWIRE_OLDPWD=\//OLDPWD=/}")
            exec {_sw_fd}< <(printf "%s\0" "${_sw_given[@]/#SLURM_STEPWIRE_OLDPWD=*}")'; then
        export SLURM_STEPWIRE_GIVEN="$_sw_fd $!" LD_LIBRARY_PATH="$1"
        unset LD_PRELOAD LD_AUDIT
    fi 2>/dev/null
    shift
    exec "$@"
}

# A starting bash looks at the folder in OLDPWD, whose server may hang. So it has come under another name.
[ -z "${SLURM_STEPWIRE_OLDPWD-}" ] || export OLDPWD="$SLURM_STEPWIRE_OLDPWD"
unset SLURM_STEPWIRE_OLDPWD
