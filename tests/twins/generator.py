"""From a seed to a script."""

from random import Random

from tests.twins.fragments import KINDS
from tests.twins.script import Fragment, Launch, Script, Trait

# Any run of this many seeds has every kind of fragment.
ROUND = len(KINDS)
# Seeds take these in turn. A script that does not fit its turn is submitted as a file.
_LAUNCHES = (*[Launch.SBATCH] * 4, Launch.WRAP, Launch.SALLOC, Launch.LOGIN)
_BASH_SHELLS = (*["/bin/bash"] * 4, "/bin/bash -l", "/usr/bin/env bash")
_RULED = "#STEPWIRE --on-failure requeue --max-requeues 0"
_HEADERS = ("", "", _RULED, "#SBATCH -J train -t 10", "#SBATCH --open-mode=append", "#STEPWIRE --notify true")


def generate(seed: int) -> Script:
    r = Random(seed)
    fillers = [kind for kind in KINDS if not kind.traits & (Trait.SLOW | Trait.LAST)]
    kinds = [*r.sample(fillers, r.choice([0, 1, 1, 2])), KINDS[seed % ROUND]]
    r.shuffle(kinds)
    kinds.sort(key=lambda kind: Trait.LAST in kind.traits)
    fragments = tuple(
        Fragment(kind.name, kind.write(r, name), kind.traits)
        for kind, name in zip(kinds, "abc", strict=False)
    )
    has = Script(fragments).has
    launch = _LAUNCHES[seed % len(_LAUNCHES)]
    if (launch is Launch.WRAP and has(Trait.BASH | Trait.FILE)) or (has(Trait.BATCH) and not launch.is_batch):
        launch = Launch.SBATCH
    shell = r.choice(_BASH_SHELLS if has(Trait.BASH) else (*_BASH_SHELLS, "/bin/sh", "/bin/sh"))
    if launch is Launch.WRAP:
        shell = "/bin/sh"
    options = ["", "", "set -e", "set -u"]
    if "bash" in shell:
        options.append("set -euo pipefail")
        # Outside a batch job the trace would show that `stepwire srun` was typed.
        if launch.is_batch and not has(Trait.UNTRACEABLE):
            options += ["set -x", "set -euxo pipefail"]
    settings = (r.choice(options), r.choice(["", "", "", "umask 077", "ulimit -n 256", "export LC_ALL=C"]))
    header = r.choice(_HEADERS) if launch is Launch.SBATCH else ""
    return Script(
        fragments,
        launch,
        shell,
        tuple(filter(None, (header, *settings))),
        one_file=r.random() < 0.2 and "x" not in settings[0],
        why_after=round(r.uniform(0, 1.5), 1) if r.random() < 0.25 else None,
    )
