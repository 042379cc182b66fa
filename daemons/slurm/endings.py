"""How a step and its tasks ended, from what the real srun says. No I/O.

Slurm names each task that fails. Of one that succeeds it says nothing.
"""

import re
import signal
from collections.abc import Iterable, Mapping
from functools import cache

from stepwire.schemas.errors import StepwireError
from stepwire.schemas.frames import Exit
from stepwire.schemas.ranks import parse_ranks

_FAILURE = re.compile(rb"srun: error: (\S+): tasks? ([0-9,-]+): (.*?)(?: \(core dumped\))?$", re.MULTILINE)
_CODE = re.compile(rb"Exited with exit code ([0-9]{1,3})")
CANCELLATION = re.compile(rb"\*\*\* (?:STEP|JOB) \S+ ON \S+ CANCELLED AT [^\n]* \*\*\*")
_ABORTED = re.compile(rb"^srun: (?:Job step aborted|forcing job termination|sending Ctrl-C)", re.MULTILINE)
_GAVE_UP = re.compile(rb"^srun: error: (?:Timed out waiting|Node failure|Application launch)", re.MULTILINE)
OUT_OF_MEMORY = b"Out Of Memory"


@cache
def _signals() -> dict[bytes, int]:
    names = {(signal.strsignal(number) or "").encode(): number for number in range(1, signal.NSIG)}
    return names | {OUT_OF_MEMORY: signal.SIGKILL}


class Endings:
    def __init__(self) -> None:
        self.exits: dict[int, Exit] = {}
        self.verdict: tuple[str, str] | None = None
        """The step's state and the reason, where the exits do not decide that."""
        self.aborted = False
        self._gave_up = self._waited = False

    @property
    def worth_a_summary(self) -> bool:
        """Tasks have failed, and not just because somebody cancelled them."""
        cancelled = self.verdict is not None and self.verdict[0] != "TIMEOUT" and not self._waited
        return any(exit.failed for exit in self.exits.values()) and not cancelled

    def read(self, text: bytes, task_offsets: Mapping[str, int] | None = None) -> dict[int, Exit]:
        """Returns the failures that these lines report. `task_offsets` are as in SrunReport."""
        cancellation = CANCELLATION.search(text)
        if cancellation and b"DUE TO TIME LIMIT" in cancellation[0]:
            self.verdict = "TIMEOUT", "time limit"
        if cancellation and b"DUE TO JOB REQUEUE" in cancellation[0]:
            self.verdict = "REQUEUED", "ended by Slurm"
        if (cancellation or _ABORTED.search(text)) and not self.aborted:
            self.aborted = True
            if not any(exit.failed for exit in self.exits.values()):  # or this is what -K does about one
                self.verdict = self.verdict or ("CANCELLED", "ended by Slurm")
        self._gave_up = self._gave_up or bool(_GAVE_UP.search(text))
        self._waited = self._waited or b"srun: First task exited" in text
        failures: dict[int, Exit] = {}
        for node, tasks, how in _FAILURE.findall(text):
            code = _CODE.fullmatch(how)
            if code or how in _signals():
                offset = (task_offsets or {}).get(node.decode(errors="replace"), 0)
                try:
                    exit = Exit(code=int(code[1])) if code else Exit(signal=_signals()[how])
                    failures |= {offset + task: exit for task in parse_ranks(tasks.decode())}
                except StepwireError:
                    continue
        self.exits |= failures
        return failures

    def rest(self, tasks: Iterable[int], srun: Exit) -> dict[int, Exit]:
        """Once the real srun has ended: the other tasks' exits, as far as they can be known."""
        silent = [task for task in tasks if task not in self.exits]
        explained = not srun.failed or any(each.failed for each in self.exits.values())
        if srun.signal or self._gave_up:
            return {}
        if explained:
            return dict.fromkeys(silent, Exit())
        if self.aborted and srun.code > 128:
            return dict.fromkeys(silent, Exit(signal=srun.code - 128))
        return dict.fromkeys(silent, srun) if len(silent) == 1 else {}
