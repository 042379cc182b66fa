"""What the real srun says under --verbose: a step's id and layout, with no help from its tasks. No I/O."""

import re

from stepwire.schemas.ids import StepKey
from stepwire.schemas.jobs import JobFacts
from stepwire.schemas.messages import JoinStep
from stepwire.schemas.ranks import parse_ranks

_START = rb"srun: (?:\w+/\w+: \w+: )?"  # some versions name the plug-in and its function
_STEP = rb"(?:StepId=)?([0-9]+)\.([0-9]+)(?:\+([0-9]+))?"
_LAUNCHING = re.compile(_START + rb"launching %b on host (\S+), [0-9]+ tasks: \[?([0-9,-]+)\]?$" % _STEP)
_STARTED = re.compile(_START + rb"Node \S+ [0-9]+ tasks started")
_EXIT_NEWS = re.compile(_START + rb"Received task exit notification for [0-9]+ tasks? of (?:step )?" + _STEP)
_COMPLETED = re.compile(_START + rb"\S+: tasks? ([0-9,-]+): Completed$")
_COMPLAINT = re.compile(rb"srun: (?:error|fatal)")
_FIRST_OPTION, _LAST_OPTION = b"srun: defined options\n", b"srun: end of defined options\n"
# Slurm marks no line as verbose. One that is not known here is shown, so that no message gets lost.
_VERBOSE = re.compile(
    _START + rb"(?:launching |Node \S+ [0-9]+ tasks started|Received task exit |\S+: tasks? [0-9,-]+: "
    rb"|jobid [0-9]+: nodes|CpuBindType=|Implicitly setting |Waiting for resource configuration"
    rb"|Nodes \S+ are ready for job|(?:modes|[ug]id|[amc]time|size|jobid|node_list) += |File compressed from "
    rb"|Complete (?:StepId=|job step )\S+ received|Signal [0-9]+ received"
    rb"|(?:.* )?loaded(?: with argument [0-9]+)?$)"
)

_Part = tuple[int, int, int]
"""Job, step and component. Only a heterogeneous step has several."""


def _part(found: re.Match[bytes]) -> _Part:
    return int(found[1]), int(found[2]), int(found[3] or 0)


class LaunchLog:
    def __init__(self, *, verbose: bool, quiet: bool) -> None:
        """`verbose` and `quiet` are what the user has asked for."""
        self.node_count = 0
        self._verbose, self._quiet = verbose, quiet
        self._parts: dict[_Part, list[tuple[str, list[int]]]] = {}
        self._expected_parts = self._started = 0
        self._among_options = False
        self._exiting: _Part | None = None

    @property
    def has_every_part(self) -> bool:
        return len(self._parts) >= max(1, self._expected_parts)

    @property
    def all_started(self) -> bool:
        return self.has_every_part and self._started >= self.node_count

    @property
    def task_offset(self) -> int:
        """Labels count through a heterogeneous step, but news of exits starts anew in each part."""
        earlier = (nodes for part, nodes in self._parts.items() if self._exiting and part < self._exiting)
        return sum(len(tasks) for nodes in earlier for _, tasks in nodes)

    @property
    def nodes_by_job(self) -> dict[int, set[str]]:
        """Each part of a heterogeneous job has an id of its own."""
        found: dict[int, set[str]] = {}
        for (job, _, _), nodes in self._parts.items():
            found.setdefault(job, set()).update(node for node, _ in nodes)
        return found

    def learn_layout(self, line: bytes) -> None:
        if found := _LAUNCHING.match(line):
            tasks = list(parse_ranks(found[5].decode()))
            self._parts.setdefault(_part(found), []).append((found[4].decode(errors="replace"), tasks))
            self.node_count += 1
        self._started += bool(_STARTED.match(line))
        self._expected_parts += line == _LAST_OPTION

    def joins(self, launch: int, job: JobFacts, attempt: int) -> list[JoinStep]:
        """One for each node. The parts of a heterogeneous step make one step."""
        places: list[tuple[str, list[int]]] = []
        count = 0
        for _, nodes in sorted(self._parts.items()):
            places += [(node, [count + task for task in tasks]) for node, tasks in nodes]
            count += sum(len(tasks) for _, tasks in nodes)
        if not places:
            return []
        first_job, step, _ = min(self._parts)
        key = StepKey(job.id or first_job, step, attempt)
        array = None if job.array_job is None else (job.array_job, job.array_index or 0)
        return [
            JoinStep(launch, key, len(places), count, source, node, tasks, array)
            for source, (node, tasks) in enumerate(places)
        ]

    def completed(self, line: bytes) -> list[int]:
        """The tasks of whose success the line tells."""
        if found := _EXIT_NEWS.match(line):
            self._exiting = _part(found)
        found = _COMPLETED.match(line)
        return [self.task_offset + task for task in parse_ranks(found[1].decode())] if found else []

    def hides(self, line: bytes) -> bool:
        """Whether the user's own command would not have printed the line."""
        among_options = self._among_options or line == _FIRST_OPTION
        self._among_options = among_options and line != _LAST_OPTION
        if self._verbose or _COMPLAINT.match(line):
            return False
        return among_options or bool(_VERBOSE.match(line)) or (self._quiet and line.startswith(b"srun: "))
