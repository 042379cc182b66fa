"""Runs generated job scripts on plain Slurm and under Stepwire, and reports what differs.

It uses the cluster of --conf or SLURM_CONF, whose nodes must all be this machine. Without one it starts its
own, which needs root. Root runs the jobs as the user nobody.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from tests.twins import allowed
from tests.twins.campaign import Campaign, Result
from tests.twins.generator import ROUND, generate
from tests.twins.site import Site
from tests.twins.trial import judge, judge_plain


def _seeds(text: str) -> list[int]:
    if not re.fullmatch(r"\d+(-\d+)?(,\d+(-\d+)?)*", text):
        raise argparse.ArgumentTypeError("write them as in 7, 0-999 or 3,10-12")
    ranges = (each.split("-") for each in text.split(","))
    return [seed for ends in ranges for seed in range(int(ends[0]), int(ends[-1]) + 1)]


def _installation(text: str) -> Path:
    path = Path(text).absolute()
    command = path / "bin/stepwire" if path.is_dir() else path
    if not command.is_file():
        raise argparse.ArgumentTypeError(f"there is no {command}")
    return command


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.twins", description=__doc__)
    add = parser.add_argument
    add("--seeds", type=_seeds, default=f"0-{ROUND - 1}", help="default: %(default)s, with every fragment")
    add("--jobs", type=int, metavar="N", help="twin runs at once; default: as many as the cluster holds")
    add("--stepwire", type=_installation, default=sys.prefix, help="a virtual environment or its command")
    add("--conf", default=os.environ.get("SLURM_CONF"), help="the slurm.conf of a running cluster")
    add("--nodes", type=int, default=12, metavar="N", help="of a cluster of its own; default: %(default)s")
    add("--shrink", type=int, default=3, metavar="N", help="how many failures; default: %(default)s")
    add("--blocker", type=Path, help="programs/blocker.c, built elsewhere, for a site without gcc")
    add("--plain-twice", action="store_true", help="check the generator: plain Slurm against itself")
    add("--show", action="store_true", help="print the scripts, and run nothing")
    add("--allowed", action="store_true", help="print the table of allowed differences")
    return parser.parse_args()


@contextmanager
def _own_cluster(nodes: int) -> Iterator[str]:
    from tests.clusters.conftest import free_port_run  # needs pytest, which another site may lack

    cluster = Path(__file__).parent.parent / "peers/slurm-cluster"
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:
        os.chmod(folder, 0o755)
        port = os.environ.get("SLURM_PEER_PORT") or str(free_port_run(nodes + 1))
        env = os.environ | {"SLURM_PEER_DIR": folder, "SLURM_PEER_PORT": port}
        try:
            if subprocess.run([cluster, "up", str(nodes)], env=env).returncode:
                sys.exit("no cluster could be started: name a running one with --conf")
            yield f"{folder}/slurm.conf"
        finally:
            subprocess.run([cluster, "down"], env=env)


def _tell(result: Result) -> None:
    if result.verdict.faults or result.verdict.unsteady:
        print(result, flush=True)


def _run(site: Site, options: argparse.Namespace) -> bool:
    began = time.monotonic()
    campaign = Campaign(site, options.jobs or site.room(), judge_plain if options.plain_twice else judge)
    results = campaign.run(options.seeds, _tell)
    failures = [result for result in results if result.verdict.faults]
    unsteady = sum(bool(result.verdict.unsteady) for result in results)
    print(f"{len(results)} twin runs in {time.monotonic() - began:.0f} s: {len(failures)} differ", end="")
    print(f", and plain Slurm disagrees with itself in {unsteady}", flush=True)
    if left_out := len(options.seeds) - len(results):
        print(f"{left_out} seeds were left out: a small home needs root, and C programs gcc or --blocker")
    if failures[: options.shrink]:
        print(f"\n{campaign.shrink(failures[: options.shrink])}")
    return not failures


def main() -> int:
    options = _options()
    if options.allowed:
        print(allowed.table())
        return 0
    if options.show:
        print("\n".join(f"seed {seed}\n{generate(seed)}" for seed in options.seeds))
        return 0
    with nullcontext(options.conf) if options.conf else _own_cluster(options.nodes) as conf:
        site = Site(os.path.abspath(conf), options.stepwire, options.blocker)
        try:
            agreed = _run(site, options)
        finally:
            left_behind = site.close()
    for command in left_behind:
        print(f"left behind: {command}")
    return 0 if agreed and not left_behind else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
