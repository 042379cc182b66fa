"""A task that writes checksummed lines until the file argv[1] exists, and then says how many.

It also says how long its slowest write took.
"""

import hashlib
import os
import sys
import time


def line(task, number):
    digest = hashlib.sha1(b"%d %d" % (task, number)).hexdigest().encode()
    return b"%d %d %b;\n" % (task, number, digest * (300 if number % 199 == 7 else number % 4 + 1))


def lines(task, first, end):
    return b"".join(line(task, number) for number in range(first, end))


def main(stop_file):
    task, count, longest = int(os.environ["SLURM_PROCID"]), 0, 0
    while not os.path.exists(stop_file):
        burst, began = count % 23 + 1, time.monotonic()
        sys.stdout.buffer.write(lines(task, count, count + burst))
        sys.stdout.buffer.flush()
        count, longest = count + burst, max(longest, time.monotonic() - began)
        time.sleep(0.04)
    with open(f"{stop_file}.{task}", "w") as file:
        file.write(str(count))
    with open(f"{stop_file}.{task}.pause", "w") as file:
        file.write(str(longest))


if __name__ == "__main__":
    main(sys.argv[1])
