"""A job script, as parts that can be taken away.

The name of a file that a script writes says how it is compared:
`.err` takes stderr, `.any` has lines in no fixed order, `.env` is from `env -0`, `.cost` is from `usage`.
"""

import re
from dataclasses import dataclass
from enum import Enum, Flag, auto

ALLOCATION = ("-N2", "-n4", "--mincpus=2")


class Launch(Enum):
    SBATCH = "sbatch job.sh"
    WRAP = 'sbatch --wrap "$(cat job.sh)"'
    SALLOC = "salloc ./job.sh"
    LOGIN = "./job.sh"

    @property
    def is_batch(self) -> bool:
        return self in (Launch.SBATCH, Launch.WRAP)


class Trait(Flag):
    NONE = 0
    SLOW = auto()  # never drawn as a filler
    LAST = auto()  # ends the script
    BATCH = auto()  # needs a batch job
    FILE = auto()  # needs to be submitted as a file
    BASH = auto()
    UNTRACEABLE = auto()  # its `set -x` trace differs from run to run
    GAPS = auto()  # the journal may lack something, if it says so
    PARENTLESS = auto()  # Slurm starts its tasks with no parent of ours
    QUIET = auto()  # silent for long enough that the watchdog looks
    PYXIS = auto()
    COMPILED = auto()
    SMALL_HOME = auto()


@dataclass(frozen=True)
class Fragment:
    name: str
    text: str
    traits: Trait = Trait.NONE


@dataclass(frozen=True)
class Script:
    fragments: tuple[Fragment, ...]
    launch: Launch = Launch.SBATCH
    shell: str = "/bin/bash"
    settings: tuple[str, ...] = ()
    one_file: bool = False  # for stdout and stderr
    why_after: float | None = None  # seconds from the job's start, besides the looks that it pauses for

    def has(self, trait: Trait) -> bool:
        return any(trait & fragment.traits for fragment in self.fragments)

    @property
    def output_files(self) -> tuple[str, str]:
        if self.one_file:
            return "job.any.err", "job.any.err"
        # The commands of a pipeline are traced in any order.
        traced = any(re.match(r"set -\w*x", line) for line in self.settings)
        return "job.out", "job.any.err" if traced else "job.err"

    def text(self, stepwire: bool = False) -> str:
        body = "\n".join([f"#!{self.shell}", *self.settings, *(each.text for each in self.fragments), ""])
        if stepwire and not self.launch.is_batch:
            return re.sub(r"\bsrun ", "stepwire srun ", body)
        return body

    def __str__(self) -> str:
        files = " and ".join(dict.fromkeys(self.output_files))
        why = "" if self.why_after is None else f", `why` after {self.why_after} s"
        return f"$ {self.launch.value}    # output in {files}{why}\n{self.text()}"
