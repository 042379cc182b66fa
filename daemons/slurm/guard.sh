# Keeps a task's pipes open, and passes their output on to Slurm if the publisher is killed.
# Arguments: the task's process id, and what to write first on stdout and on stderr.
# Descriptors: 0 comes from the publisher, 1 and 2 are Slurm's, 3 and 4 the task's pipes, and 5 keeps the
# task's epilog waiting.
while read -r channel; do
    # Nobody reads this channel any more, and the task is to find that out.
    if [ "$channel" = 0 ]; then exec 3</dev/null; else exec 4</dev/null; fi
done
printf %s "$2"
printf %s "$3" >&2

# cat also ends before the task has opened its pipe, and whenever a terminal is empty.
pass_on() {
    while kill -0 "$1"; do
        cat
        sleep 0.1 || sleep 1
    done
    cat
}
pass_on "$1" <&3 2>/dev/null &
pass_on "$1" <&4 >&2 2>/dev/null
wait
