"""The verdict on one script."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tests.twins.comparison import differences, faults
from tests.twins.outcome import Outcome
from tests.twins.script import Script

RunSide = Callable[[Script, bool], Outcome]
_PLAIN_RERUNS = 2


@dataclass
class Verdict:
    faults: dict[str, str] = field(default_factory=dict)
    unsteady: dict[str, str] = field(default_factory=dict)  # where plain Slurm disagrees with itself


def judge(run: RunSide, script: Script) -> Verdict:
    """Only the plain side is run again: a fault that shows only sometimes is still a fault."""
    plain, ours = run(script, False), run(script, True)
    verdict = Verdict(faults(script, plain, ours))
    if plain.facts.get("exit status") == "does not end":
        return Verdict({"script": "does not end on plain Slurm"})
    for _ in range(_PLAIN_RERUNS):
        if not verdict.faults.keys() - ours.complaints.keys():
            break
        again = run(script, False)
        verdict.unsteady |= differences(plain, again)
        confirmed = faults(script, again, ours).keys() - verdict.unsteady.keys()
        verdict.faults = {subject: text for subject, text in verdict.faults.items() if subject in confirmed}
    return verdict


def judge_plain(run: RunSide, script: Script) -> Verdict:
    """A check of the generator: plain Slurm against itself."""
    return Verdict(differences(run(script, False), run(script, False)))
