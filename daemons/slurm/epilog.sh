#!/bin/sh
# Slurm runs this after each task, and only then reports its end and kills what is left of the step. It
# waits until the task's output has left the node. Slurm gives it 5 s.
dir=$SLURM_STEPWIRE_FOLDER-$SLURM_NODEID
own=$dir/$SLURM_PROCID
if [ ! -O "$dir" ]; then
    :
elif [ ! -p "$own.go" ]; then
    # The task was ended before it began.
    [ ! -p "$dir/requests" ] || echo "end $SLURM_PROCID 0" 1<>"$dir/requests"
else
    # The second opening leaves only the publisher and the task's guard as writers: if both are gone, or
    # once they go, `read` meets the end of the pipe.
    (
        exec 0<>"$own.go" 0<"$own.go"
        [ ! -p "$dir/requests" ] || echo "end $SLURM_PROCID 0" 1<>"$dir/requests"
        read -r _
    ) 2>/dev/null
    if [ -p "$own.go" ]; then (
        PATH=/usr/bin:/bin
        rm -f "$own.go" "$own.out" "$own.err"
        set -- "$dir"/*.go
        [ -p "$1" ] || rm -rf "$dir"
    ) 2>/dev/null; fi
fi
[ -z "$SLURM_STEPWIRE_EPILOG" ] || exec "$SLURM_STEPWIRE_EPILOG"
