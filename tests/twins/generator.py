"""From a seed to a script."""

from random import Random

from tests.twins.fragments import KINDS
from tests.twins.script import Fragment, Launch, Script, Trait

# Any run of this many seeds has every kind of fragment.
ROUND = len(KINDS)
_LAUNCHES = {Launch.SBATCH: 7, Launch.WRAP: 1, Launch.SALLOC: 1, Launch.LOGIN: 1}
_SHELLS = {"/bin/bash": 4, "/bin/bash -l": 1, "/usr/bin/env bash": 1, "/bin/sh": 2}


def _draw(r: Random, weights: dict, fits):
    fitting = [each for each in weights if fits(each)]
    return r.choices(fitting, [weights[each] for each in fitting])[0]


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

    def launch_fits(launch: Launch) -> bool:
        if launch is Launch.WRAP:
            return not has(Trait.BASH | Trait.FILE)
        return launch.is_batch or not has(Trait.BATCH)

    launch = _draw(r, _LAUNCHES, launch_fits)
    shell = _draw(r, _SHELLS, lambda shell: "bash" in shell or not has(Trait.BASH))
    if launch is Launch.WRAP:
        shell = "/bin/sh"
    options = ["", "", "set -e", "set -u"]
    if "bash" in shell:
        options.append("set -euo pipefail")
        # Outside a batch job the trace would show that `stepwire srun` was typed.
        if launch.is_batch and not has(Trait.UNTRACEABLE):
            options += ["set -x", "set -euxo pipefail"]
    settings = (r.choice(options), r.choice(["", "", "", "umask 077", "ulimit -n 256", "export LC_ALL=C"]))
    return Script(
        fragments,
        launch,
        shell,
        tuple(filter(None, settings)),
        one_file=r.random() < 0.2 and "x" not in settings[0],
        why_after=round(r.uniform(0, 1.5), 1) if r.random() < 0.25 else None,
    )
