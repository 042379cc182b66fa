# Keeps a task's pipes open, and passes their output on to Slurm if the publisher is killed.
# Arguments: the task's shell, the file that it makes when the task has ended, and what to write first on
# stdout and on stderr.
# Descriptors: 0 comes from the publisher, 1 and 2 are Slurm's, 3 and 4 the task's pipes, and 5 keeps the
# task's shell waiting.
shell=$1 ended=$2
while read -r channel; do
    # Nobody reads this channel any more, and the task is to find that out.
    if [ "$channel" = 0 ]; then exec 3</dev/null; else exec 4</dev/null; fi
done
printf %s "$3"
printf %s "$4" >&2

pause() { sleep 0.1 || sleep 1; }
task_runs() { kill -0 "$shell" && [ ! -e "$ended" ]; }

# cat also ends before the task has opened its pipe, and whenever a terminal is empty.
pass_on() {
    while task_runs; do
        cat
        pause
    done
    cat
}
pass_on <&3 5>&- 2>/dev/null &
stdout=$!
pass_on <&4 5>&- >&2 2>/dev/null &
stderr=$!
exec 2>/dev/null
while task_runs; do pause; done

# Something that the task left behind may hold its pipes for ever.
pauses=30
while [ $((pauses -= 1)) -gt 0 ] && { kill -0 "$stdout" || kill -0 "$stderr"; }; do pause; done
