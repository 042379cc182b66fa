#!/usr/bin/env bash
# Runs part of CPython's own test suite, verbose, split over four nodes, with two viewers attached.
# Both viewers must end up with the same lines from each node.
set -euo pipefail
eval "$(stepwire env)"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

if ! python3 -c 'import test.test_textwrap' 2>/dev/null; then
    echo "This Python comes without its test suite. Debian has it in libpython3.N-testsuite." >&2
    exit 1
fi
cat >suites <<'END'
0 python3 -m unittest -v test.test_textwrap test.test_string
1 python3 -m unittest -v test.test_fractions test.test_bisect
2 python3 -m unittest -v test.test_csv test.test_shlex
3 python3 -m unittest -v test.test_heapq test.test_base64
END

step=$(srun --detach -Q -N4 --multi-prog suites)
stepwire logs -f -l "$step" >first.txt 2>&1 &
sattach -Q -l "$step" </dev/null 2>&1 | tee second.txt
wait

cmp <(sort -s -k1,1 first.txt) <(sort -s -k1,1 second.txt)
echo "Both viewers saw the same $(wc -l <first.txt) lines."
stepwire verify "$step"
