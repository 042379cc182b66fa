"""The ports that a collector may listen on at a site that opens only some."""

import glob
import os
import re

from stepwire.fabric.disk import read_file

SYSTEM_CONFIGS = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
_RANGE = re.compile(rb"(?im)^[ \t]*SrunPortRange[ \t]*=[ \t]*\"?([0-9]{1,5})-([0-9]{1,5})")
_INCLUDE = re.compile(rb"(?im)^[ \t]*include[ \t]+([^\s#]+)")
_DEEPEST_INCLUDE = 4


def srun_port_range() -> tuple[int, int] | None:
    """From Slurm's configuration file, which costs its controller nothing."""
    given = os.environ.get("SLURM_CONF")
    return next(filter(None, (_range_in(path, 0) for path in ([given] if given else SYSTEM_CONFIGS))), None)


def _range_in(path: str, depth: int) -> tuple[int, int] | None:
    try:
        text = read_file(path) or b""
    except OSError:
        return None
    if found := _RANGE.findall(text):
        return int(found[-1][0]), int(found[-1][1])
    names = _INCLUDE.findall(text) if depth < _DEEPEST_INCLUDE else []
    patterns = (os.path.join(os.path.dirname(path), os.fsdecode(name)) for name in names)
    included = (each for pattern in patterns for each in sorted(glob.glob(pattern)))
    return next(filter(None, (_range_in(each, depth + 1) for each in included)), None)
