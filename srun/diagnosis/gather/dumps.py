"""Finding the dumps of PyTorch's Flight Recorder that a step may have written."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from string import Template

import msgspec

from stepwire.daemons.host.deadline import do_on_thread
from stepwire.daemons.store.catalog import Catalog
from stepwire.daemons.store.runs import recorded_steps
from stepwire.schemas import limits
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.ids import BATCH
from stepwire.schemas.jobs import Job
from stepwire.srun.diagnosis.case import Case
from stepwire.srun.diagnosis.dumps import Dump, Dumps
from stepwire.srun.diagnosis.read.timeline import SECOND_NS

_VARIABLES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
_TOLD = re.compile(
    r"Finished writing (?:Flight Recorder|NCCLPG) debug info to (\S{1,1000}?)\d+$", re.MULTILINE
)
_TIMEOUTS = ("collective operation timeout", "dump signal", "Timed out waiting", "Operation timed out")
_ASSIGNMENT = re.compile(
    r"""^[^#\n]*?\b(TORCH_(?:FR_DUMP|NCCL_DEBUG_INFO)_TEMP_FILE)=["']?([^\s"';]+)""", re.MULTILINE
)
_SCRIPT_BYTES = 256 * limits.KIB
_STEPS = 4
_SECONDS = 4.0
_OUTPUT_BYTES = 64 * limits.MIB
_SLACK_NS = 120 * SECOND_NS
"""A file has its server's time, and PyTorch goes on for a minute after a dump."""


def _own_prefixes(case: Case, variables: Mapping[str, str]) -> Iterator[str]:
    for transcript in case.transcripts.values():
        if "debug info to" in transcript.text:
            yield from _TOLD.findall(transcript.text)[-1:]
    yield from [variables[name] for name in _VARIABLES if variables.get(name)][:1]


def _default_prefixes(variables: Mapping[str, str]) -> list[str]:
    cache = variables.get("XDG_CACHE_HOME") or f"{variables.get('HOME') or os.path.expanduser('~')}/.cache"
    return [f"{cache}/torch/comm_lib_trace_rank_", "/tmp/nccl_trace_rank_"]


def _has_timed_out(case: Case) -> bool:
    return any(words in each.text for each in case.transcripts.values() for words in _TIMEOUTS)


def _read(prefixes: Sequence[str], since_ns: int, until_ns: int) -> list[Dump]:
    program = os.path.join(os.path.dirname(__file__), "dump_reader.py")
    command = [sys.executable, "-I", "-S", program, str(since_ns), str(until_ns), *prefixes]
    found: dict[tuple[int, int], Dump] = {}
    reader = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )

    def take() -> None:
        left = _OUTPUT_BYTES
        with reader:
            while reader.stdout and (line := reader.stdout.readline(left)):
                left -= len(line)
                with suppress(msgspec.MsgspecError):
                    dump = msgspec.json.decode(line, type=Dump)
                    found[dump.source, dump.rank] = dump

    do_on_thread(take, _SECONDS)
    reader.kill()
    return list(found.copy().values())


def _of_step(case: Case, variables: Mapping[str, str]) -> list[Dumps]:
    folder = os.fsdecode(case.job.work_dir) or os.getcwd()
    own = [os.path.join(folder, each) for each in dict.fromkeys(_own_prefixes(case, variables))][:_STEPS]
    defaults = _default_prefixes({**os.environ, **variables})
    # The shell that asks often has what the job had. Other jobs of that shell write there too.
    guesses = [os.path.join(folder, os.environ[name]) for name in _VARIABLES if os.environ.get(name)]
    private = [
        each for each in own if each.startswith(f"{folder}/") or str(case.job.id) in re.findall(r"\d+", each)
    ]
    private = [each for each in private if each not in defaults]
    prefixes = [*dict.fromkeys(private + (own + guesses + defaults) * _has_timed_out(case))]
    if not (prefixes := [each for each in prefixes if "\0" not in each]):
        return []
    dumps = _read(prefixes, (case.began_ns or case.now_ns) - _SLACK_NS, case.now_ns + _SLACK_NS)
    return [
        Dumps(prefix, prefix not in private, found)
        for source, prefix in enumerate(prefixes)
        if (found := [each for each in dumps if each.source == source])
    ]


def _of_script(job: Job) -> dict[str, str]:
    """A job without Stepwire has no record of its variables, but its script may show them."""
    known = {"SLURM_JOB_ID": job.id, "SLURM_JOBID": job.id, "SLURM_JOB_NAME": job.name}
    folders = dict.fromkeys(("PWD", "SLURM_SUBMIT_DIR"), os.fsdecode(job.work_dir))
    with suppress(OSError), open(os.open(job.script_path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        found = _ASSIGNMENT.findall(os.fsdecode(file.read(_SCRIPT_BYTES) or b""))
        values = {**os.environ, **folders, **known}
        return {name: os.path.expanduser(Template(text).safe_substitute(values)) for name, text in found}
    return {}


def _variables(case: Case, catalog: Catalog) -> dict[str, str]:
    if not case.has_all_ranks:
        return _of_script(case.job)
    key, files = case.state.info.key, catalog.files
    found: dict[str, str] = {}
    with suppress(StepwireError, OSError):  # only the owner may read the record
        runs = {run.step: run for run in recorded_steps(files, key.job, key.attempt)}
        for run in filter(None, map(runs.get, (BATCH, key.step))):
            found |= run.variables | (run.python.variables if run.python else {})
    return found


def add_dumps(cases: Sequence[Case], catalog: Catalog) -> None:
    """To the newest steps that have not completed."""
    unwell = [each for each in cases if not (each.state.outcome and each.state.outcome.state == "COMPLETED")]
    unwell = [each for each in unwell if each.state.outcome or each.probes or _has_timed_out(each)]
    stepped = {each.job.id for each in cases if each.state.info.key.step != BATCH}
    unwell = [
        each
        for each in unwell
        if each.state.info.key.step != BATCH
        or each.job.id not in stepped
        or (_has_timed_out(each) and not each.gave_remarks)
    ]
    unwell.sort(key=lambda each: (_has_timed_out(each), each.state.info.key.step != BATCH, each.now_ns))
    for case in unwell[-_STEPS:]:
        with suppress(OSError):
            case.dumps = _of_step(case, _variables(case, catalog))
