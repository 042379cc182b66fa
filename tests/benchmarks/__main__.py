"""Runs the benchmarks and prints their tables. Give it a machine that does nothing else."""

import argparse
from importlib import import_module

from tests.benchmarks import peers

PARTS = [
    "footprint",
    "peers",
    "growth",
    "training",
    "between_hosts",
    "viewers",
    "logs_views",
    "metrics",
    "dashboard",
    "scale",
    "foresight",
    "usage",
]


def show(figures):
    print("| Figure | Result |\n|---|---|")
    for name, value in figures.items():
        print(f"| {name} | {value:.{0 if abs(value) >= 20 else 2}f} |")
    print(flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; default: all")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    for part in options.parts or PARTS:
        if part != "peers":
            show(import_module(f"tests.benchmarks.{part}").measure())
            continue
        medians = peers.race()
        print(peers.table(medians), end="\n\n")
        show(peers.ratios(medians))


if __name__ == "__main__":
    main()
