#!/bin/bash
# Eight tasks hang with the same last line. Their stacks show which one is to blame.
set -euo pipefail

step=$(stepwire srun -Q --detach --overcommit -N1 -n8 python "$(dirname "$0")/train.py")
trap 'stepwire scancel "$step"' EXIT
until [ "$(stepwire logs "$step" | grep -c 'step 3')" = 8 ]; do sleep 0.2; done
stepwire why "$step" --stacks
