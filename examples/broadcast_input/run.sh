#!/usr/bin/env bash
# Pipes a million lines to four nodes. One of them stops reading early, and the others still get it all.
set -euo pipefail
seq 1000000 | stepwire srun -N4 --label-format '{node}: ' sh -c '
    if [ "$SLURM_PROCID" = 1 ]; then echo "left after line $(head -1)"; else echo "read $(wc -l) lines"; fi'
