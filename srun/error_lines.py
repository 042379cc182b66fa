"""Which lines speak of errors, with what we know of the messages of PyTorch, NCCL, CUDA, MPI and Fortran.

To teach `why` a message, add a row to MESSAGES. Its line must hold one of the _HINTS.
"""

import re
from enum import Enum, Flag, auto
from functools import lru_cache
from typing import NamedTuple

from stepwire.daemons.slurm.says.messages import SLURMSTEPD_PREFIX


class Meaning(Enum):
    NOISE = auto()
    """Looks like an error and is none, or only repeats one."""
    TERMINATED = auto()
    """The rank was told to stop."""
    TIMED_OUT = auto()
    LOST_PEER = auto()
    DISAGREED = auto()
    """The ranks have called different collectives."""
    SIGNAL = auto()
    """A handler reports the signal that ends the rank."""
    ABORT = auto()
    """The rank ends the whole job. What it said before gives the reason."""
    FOOTER = auto()
    """The program stops, for a reason that it has given before."""
    ERROR = auto()


class Trait(Flag):
    UNSURE = auto()
    """Everyday words: a timeout may be a collective's, or a download's."""
    FAINT = auto()
    """It has the words of an error, and does not call itself one."""
    MILD = auto()
    """A program may print it and go on."""
    ABORTS = auto()
    """It makes MPI end the whole step."""
    OF_NCCL = auto()
    OF_SHELL = auto()
    OF_LAUNCHER = auto()
    OF_WORK = auto()
    """What a program logs as it goes."""


class KnownMessage(NamedTuple):
    meaning: Meaning
    source: str
    """For the reader of this table alone."""
    pattern: str
    """Searched in a line whose digits have all been replaced by 0."""
    traits: Trait = Trait(0)

    @property
    def certain(self) -> bool:
        return not self.traits & (UNSURE | FAINT)

    @property
    def is_echo(self) -> bool:
        """It only follows from something else."""
        return self.meaning != Meaning.ERROR and not (self.meaning == Meaning.NOISE and UNSURE in self.traits)


UNSURE, FAINT, MILD, ABORTS, OF_NCCL, OF_SHELL, OF_LAUNCHER, OF_WORK = Trait
NOISE, TERMINATED, TIMED_OUT, LOST_PEER, DISAGREED, SIGNAL, ABORT, FOOTER, ERROR = Meaning

# The first row that matches decides.
MESSAGES: tuple[tuple[Meaning, str, str] | tuple[Meaning, str, str, Trait], ...] = (
    (NOISE, "Stepwire, Slurm", r"^(stepwire: (?!error: execve)|s(run|batch|alloc): )"),
    (NOISE, "Slurm", rf"^{SLURMSTEPD_PREFIX}(?!execve)"),
    (NOISE, "echoes of source", r"^(\++|>) |^ +(warnings\.)?warn\("),
    (ERROR, "dmesg", r"NVRM: .*(Xid \(PCI|fallen off the bus)", UNSURE),
    (ERROR, "NVIDIA", r"fallen off the bus|GPU is lost|Unable to determine the device handle"),
    (ERROR, "NVIDIA", r"uncorrectable ECC error enc|CUDA_ERROR_ECC_UNC|cudaErrorECCUnc"),
    (LOST_PEER, "NCCL", r"NCCL WARN .*(completion from peer|Connect to \S+ failed)", OF_NCCL),
    (NOISE, "warnings", r"^\[?W(0{3,4})? |\w*Warning\b|(?<!_DEBUG=)\bWARN(ING)?\b|(^|: )warning\b", UNSURE),
    (NOISE, "remarks", r"^\[?I0{3,4} |(?<!_DEBUG=)\b(INFO|DEBUG)\b|^wandb: ", UNSURE | OF_WORK),
    (NOISE, "remarks", r"^Exception ignored", UNSURE | OF_WORK),
    (NOISE, "Python", r"^During handling of the above|^The above exception was"),
    (NOISE, "torchrun", r"ChildFailedError|failed \(exitcode: |^\S+ FAILED$|\belastic[/.]"),
    (NOISE, "torchrun", r"^ +(error_file|traceback|exitcode) *: |^Root Cause |^Failures:"),
    (NOISE, "torch.multiprocessing", r"Process(Raised|Exited)Exception"),
    (NOISE, "accelerate", r"CalledProcessError: Command .*(torchrun|torch.distributed|deepspeed)"),
    (NOISE, "PyTorch", r"Caught \w+ in (DataLoader worker|pin memory|replica)"),
    (NOISE, "PyTorch", r"^Exception raised from |^frame #|^CUDA kernel errors might be"),
    (NOISE, "PyTorch", r"^(For debugging consider|Compile with `TORCH|Search for `cuda)"),
    (NOISE, "PyTorch", r"^nccl(?!Remote)\w+: "),
    (NOISE, "Hydra", r"^Error executing job with overrides|HYDRA_FULL_ERROR"),
    (NOISE, "libstdc++", r"^terminate called after throwing"),
    (NOISE, "PBS, LSF", r"^=>> PBS: |^TERM_[A-Z_]+: |^Read file <|^Error: software termination"),
    (NOISE, "PBS", r"^ *(Job )?Exit Status *: +0"),
    (NOISE, "DeepSpeed", r"sigkill_handler\]"),
    (NOISE, "Open MPI", r"^with errorcode|invoking MPI_ABORT|(End of|see all help /) error mes"),
    (ERROR, "MPI", r"An error occurred in MPI_Init", ABORTS),
    (NOISE, "Open MPI", r"MPI_ERRORS_ARE_FATAL|An error occurred in MPI|\] (Signal code|\[ ?0+\])"),
    (NOISE, "Open MPI", r"^  Error: {4}"),
    (NOISE, "MPICH", r"^(P?MPI|internal)\w+\(0+\)\.*: "),
    (ERROR, "MPICH, Intel MPI", r"execvp error on file"),
    (NOISE, "MPICH, Intel MPI", r"^\[(proxy|mpiexec)[:0]*@\S+\] "),
    (NOISE, "TensorFlow, JAX", r"Unable to register cu\w+ factory|computation placer already registered"),
    (NOISE, "TensorFlow", r"failed call to cuInit"),
    (NOISE, "pip, ld.so, log4j", r"pip's dependency resolver does not|: ignored\.$|ERROR StatusLogger"),
    (NOISE, "Fortran", r"^STOP +(0$|(?i:normal|done|end|success|ok))"),
    (NOISE, "gfortran", r"^Backtrace for this error|^Error termination\.|exceptions are signalling"),
    (TIMED_OUT, "PyTorch, NCCL", r"collective timeout from this local rank", OF_NCCL),
    # The rank that hangs prints the first of these too, and any failure of NCCL the second.
    (NOISE, "PyTorch, NCCL", r"(?i)dump signal|signal dumping|dump (the )?debug info|flight ?recorder"),
    (NOISE, "PyTorch, NCCL", r"Some NCCL operations have|taking the entire process|detected by watchdog"),
    (TERMINATED, "signal handlers", r"SIG(TERM|INT)\b|KeyboardInterrupt|SignalException"),
    (TIMED_OUT, "PyTorch, NCCL", r"collective (operation )?timeout|WorkNCCL.* (ran for|timed out)", OF_NCCL),
    (TIMED_OUT, "PyTorch, NCCL", r"Timeout at (NCCL work|collective)|Heartbeat monitor timed out", OF_NCCL),
    (TIMED_OUT, "PyTorch, nccl2", r"\[TC\].* Operation timed out", OF_NCCL),
    (TIMED_OUT, "PyTorch, nccl2", r"Aborting process on rank 0+ due to timeout", OF_NCCL),
    (TIMED_OUT, "Gloo", r"Timed out waiting 0+ms for|Application timeout caused pair closure"),
    (TIMED_OUT, "PyTorch", r"failed to pass monitoredBarrier|wait timeout after|Socket Timeout"),
    (TIMED_OUT, "PyTorch", r"(successfully reached|timed out in|successfully processed in) monitoredBarrier"),
    (TIMED_OUT, "PyTorch", r"Timed out after 0+ seconds waiting for clients|client socket has timed"),
    (LOST_PEER, "Gloo", r"Connection closed by peer|gloo.*(Read error|Connection re|Broken pipe)"),
    (LOST_PEER, "Gloo", r"connectFullMesh failed|gloo.*(Socket (unexpectedly )?closed|failed to connect)"),
    (DISAGREED, "Gloo, PyTorch", r"op\.preamble\.length <= op\.nbytes|Detected mismatch between collectives"),
    (LOST_PEER, "PyTorch", r"Failed to (recv|send), (got|sent) 0 bytes"),
    (LOST_PEER, "MPICH", r"Fatal error in (?!\w+_Init)\w+: (Other MPI|Unknown error class|Process failed)"),
    (LOST_PEER, "Julia", r"EOFError: read end of file", UNSURE),
    (LOST_PEER, "Horovod", r"Horovod has been shut down"),
    (LOST_PEER, "NCCL", r"ncclRemoteError|remote process exit|NCCL communicator was aborted", OF_NCCL),
    (LOST_PEER, "NCCL", r"Got completion from peer|closed by remote peer", OF_NCCL),
    (LOST_PEER, "NCCL", r"peer GPU memory over nvlink", OF_NCCL),
    (LOST_PEER, "PyTorch", r"DistNetworkError(?!.*listen)|Rendezvous(Connection|Closed)Error"),
    (LOST_PEER, "Open MPI", r"btl_tcp_(frag|endpoint).*failed|MPI_ERR_PROC_|PMIX ERROR: (UNREACH|LOST)"),
    (LOST_PEER, "Open MPI", r"An error occurred in Socket closed|peer process has unexpectedly disconnected"),
    (SIGNAL, "Python", r"Fatal Python error: (Segmentation|Bus|Illegal|Floating)"),
    (SIGNAL, "Fortran", r"forrtl: .*SIG[A-Z]+|Program received signal SIG(?!ABRT)"),
    (SIGNAL, "Open MPI, UCX", r"Signal: (Segm|Bus|Illegal|Floating)|Caught signal 0+ \("),
    (SIGNAL, "MPICH", r"WITH THE EXIT STRING: (Segm|Bus|Illegal|Floating)"),
    # A shell's report is translated, so it goes by its shape: SCRIPT: WORD N: PID TEXT COMMAND.
    (TERMINATED, "shells", r"^\S+: \w+ 0+ ?: +0+ (Terminated|Hangup|Beendet|Complété)"),
    (SIGNAL, "shells", r"^\S+: \w+ 0+ ?: +000+ (?!Done|Exit|Broken)\w", OF_SHELL),
    (SIGNAL, "shells", r"^(Segmentation fault|Bus error|Illegal instruction)( \(core.*)?$", OF_SHELL),
    (SIGNAL, "shells", r"^(Killed|Aborted)( \(core.*)?$", OF_SHELL),
    (SIGNAL, "PETSc, R, Julia", r"Caught signal number 0+ (?!Term)|\*\*\* caught (segfault|bus|illegal)"),
    (SIGNAL, "PETSc, R, Julia", r"signal \(?0+[.0)]*: (Segm|Bus)"),
    (SIGNAL, "PyTorch", r"DataLoader worker \(pid 0+\) is killed by signal: (?!Term)"),
    (ABORT, "Open MPI, MPICH", r"MPI_ABORT was invoked on rank|application called MPI_Abort"),
    (FOOTER, "workflows", r"^ *Execution halted|^Exiting because a job execution failed|^g?make.*: \*\*\* "),
    (FOOTER, "solvers", r"FOAM (parallel run )?(exit|abort)ing|^ +stopping \.\.\."),
    (FOOTER, "solvers", r"CONTINUE WITH THIS SICK JOB"),
    (FOOTER, "MATLAB, Stata, NWChem", r"^Error in \S+ \(line 0+\)$|^r\(0+\);$|^ +current input line :"),
    (FOOTER, "Intel Fortran", r"forrtl: error \(00\): Abort trap"),
    (FOOTER, "Snakemake", r"^Error in rule \S+:$", MILD),
    (FOOTER, "Gaussian, ORCA", r"^ ?Error termination (via|request)|finished by error termination"),
    (FOOTER, "any", r"(?i)^\W*(aborting( the)?( run| job| execution)?|program (stopped|aborted))\W*$"),
    (FOOTER, "any", r"FATAL.*\bsee above|^\W*(?i:abnormal.termination)"),
    (ERROR, "Nextflow", r"Error executing process >"),
    (ERROR, "NCCL", r"NCCL (error|failure)|^Last error:", OF_NCCL | MILD),
    (ERROR, "ROCm", r"Memory access fault by GPU|HW Exception by GPU|GPU Hang|HSA_STATUS_ERROR"),
    (ERROR, "Java, Go, Julia", r"^Exception in thread \".*\" \S|^panic: |^ERROR: LoadError"),
    (ERROR, "CUDA", r"(CUDA|HIP) (error|out of memory)|(CUBLAS|CUDNN)_STATUS_|OutOfMemoryError", MILD),
    (ERROR, "Fortran", r"forrtl: (severe|error)|Fortran runtime error|^ERROR STOP"),
    (ERROR, "gfortran", r"^(Operating system error|Internal Error: )|Error allocating 0+ bytes"),
    (ERROR, "gfortran", r"^STOP \S", UNSURE),
    (ERROR, "OpenMP", r"^OMP: Error #0|^libgomp: Thread creation failed"),
    (ERROR, "LAMMPS", r"^ERROR( on proc 0+)?: .*\.cpp:0+\)"),
    (ERROR, "GROMACS", r"^Fatal error:\s*$"),
    (ERROR, "VASP, CP2K", r"ZBRENT: fatal error|\[ABORT\]"),
    (ERROR, "the loader", r"error while loading shared libraries|: symbol lookup error"),
    (ERROR, "the loader", r"GLIBC\w*_\S+ not found"),
    (ERROR, "Python, Open MPI", r"python[0.]*: (No module named|can't open file)|There are not enough slots"),
    (ERROR, "bash", r": line 0+: syntax error"),
    (ERROR, "MPI", r"\*\*\* MPI_ERR_|Fatal error in (P?MPI|internal_)", ABORTS),
    (ERROR, "MPI", r"\*\*\* .*MPI.* function was called|^Attempting to use an MPI routine", ABORTS),
    (ERROR, "C, Rust", r"Assertion (.* )?failed|panicked at|double free|\*\*\* .* detected \*\*\*"),
    (ERROR, "glibc", r"^(malloc|free|realloc|munmap_chunk)\(\): |^corrupted (size vs|double-linked)"),
    (NOISE, "settings", r"(?i)\b(timeout|errors?|failed|failures?)['\"]?( ?=|: +[-0.e]+(?! ?\w))", UNSURE),
    (TIMED_OUT, "any", r"(?i)timed out|timeout ?(error|expired|after|while|waiting)", UNSURE),
    (LOST_PEER, "any", r"(?i)connection ?(reset|refused|closed|lost|aborted|error)", UNSURE),
    (LOST_PEER, "any", r"(?i)broken ?pipe|\b(lost|by) (a |the )?peer|peer (died|closed)", UNSURE),
    (ERROR, "C++", r"^ *what\(\): "),
    (ERROR, "Python, Java", r"^[\w.]*(Error|Exception)(: |$)|ERROR.*\] [\w.]+(Error|Exception): ", MILD),
    (NOISE, "counts", r"(?i)\b(0|no|without) (errors?|failed|failures?)\b", UNSURE),
    (ERROR, "any", r"\b(ERROR|FATAL|CRITICAL)\b|^\[?[EF]0{3,4} ", UNSURE),
    (ERROR, "any", r"(?i)\b(error|fatal)( in \S+)? ?:|\[(error|fatal)\]|\b(fatal|internal) error\b", UNSURE),
    (ERROR, "any", r"^\W*Error\b(?! *(=|[(]|rate|estimate|norm|bar))|\[E::\w+\]", UNSURE),
    (ERROR, "any", r"^\w+(Error|Exception) in ", UNSURE),
    (ERROR, "any", r"(?i)\b(level|severity)\w*['\"]?[:=] ?['\"]?(error|fatal|critical)\b", UNSURE),
    (ERROR, "any", r"(?i)out of memory|not enough memory|no space left|quota exceeded", UNSURE),
    (ERROR, "Perl", r"(^(Can't|Cannot|Could not|Died)| failed)\b.* at \S+ line 0+", UNSURE),
    (ERROR, "any", r"(?i)command not found|no such file|permission denied", FAINT),
    (ERROR, "any", r"^\S+(sh|script): \w+ 0+ ?: ", FAINT),
    (ERROR, "any", r": ((Not|Is) a directory|Input/output error)$", FAINT),
    (ERROR, "any", r": (Cannot allocate memory|Stale file handle)$", FAINT),
)  # fmt: skip

_LOUD_HINTS = (
    "error", "exception", "traceback", "fatal", "fault", "forrtl", "assert", "panic", "abort", "():",
    "signal",
)  # fmt: skip
_HINTS = (
    *_LOUD_HINTS, "critical", "fail", "timeout", "timed out", "connection", "peer", "pipe", "sigterm",
    "sigint", "killed", "illegal", "memory", "mpi_err", "nccl", "gloo", "_status_", "double free", "no space",
    "not found", "no such", "denied", "quota", "interrupt", "stop", "function was called", "an mpi routine",
    "corrupted", "a directory", "stale file", "barrier", "mismatch", "sick job", "shut down", "sh: ",
    "script: ", "halted", "exiting", "***", "gpu hang", "the bus", "gpu is lost", "xid ", "device handle",
    "[e::", "input line", "no module", "open file", "enough slots", "\nr(0",
    " line 0", "abnormal", "uncorrectable", "[e0", "\ne0", "[f0", "\nf0",
)  # fmt: skip
"""In lower case. Looking for these first spares nearly all lines the patterns."""

TRACEBACK = "Traceback (most recent call last)"
LINE_CHARACTERS = 1000
STAMP = (
    r" ?\[?(?:\d{4}-\d\d-\d\d[T ]|[A-Z][a-z]{2} [ \d]\d )\d\d:\d\d(?::\d\d(?:[.,]\d+)?)?"
    r"(?:Z|[-+]\d\d:?\d\d)?\]?:?[ \t](?!error: )"
)
"""A pattern for the time that ts, kubectl or a CI puts before each line. Slurm's own is none."""

_LONG_BYTES = 8192
"""From here on it pays to look for hints in the distinct lines first."""
_LABEL = re.compile(r"^(?: *0+: |\S*[]>]: ?)+")
_STAMP = re.compile(f"^{STAMP}")
_ZEROED = str.maketrans("123456789", "0" * 9)
_ZEROED_BYTES = bytes.maketrans(b"123456789", b"0" * 9)


@lru_cache(maxsize=1)
def _compiled() -> list[tuple[re.Pattern[str], KnownMessage]]:
    return [(re.compile(row[2]), KnownMessage(*row)) for row in MESSAGES]


@lru_cache(maxsize=4096)
def _look_up(line: str) -> KnownMessage | None:
    return next((message for pattern, message in _compiled() if pattern.search(line)), None)


def recognize(line: str) -> KnownMessage | None:
    return _look_up(_STAMP.sub("", line).translate(_ZEROED))


def hinted_lines(data: bytes, hints: tuple[str, ...] = _HINTS) -> list[tuple[int, int]]:
    """The start and the end of each line that may be known."""
    folded, found = data.translate(_ZEROED_BYTES).lower() + b"\n", set()
    is_long = len(folded) > _LONG_BYTES
    wording = b"\n".join([b"", *set(folded.split(b"\n"))]) if is_long else folded
    for hint in filter(wording.__contains__, map(str.encode, hints)):
        end = 0
        while (at := folded.find(hint, end)) >= 0:
            end = folded.find(b"\n", at + 1)
            found.add((folded.rfind(b"\n", 0, at + 1) + 1, end))
    return sorted(found)


def error_places(data: bytes, *, thorough: bool = False) -> dict[bytes, int]:
    """For each kind of error line, its form and where it first stands. Most lines of a log repeat others."""
    zeroed = data.translate(_ZEROED_BYTES)
    distinct = b"\n".join(set(zeroed.split(b"\n")))
    places = {}
    # Where few do, as in generated text, all hints would take a minute for each GiB.
    thorough |= len(distinct) * 4 < len(data)
    for start, end in hinted_lines(distinct, _HINTS if thorough else _LOUD_HINTS):
        form = distinct[start:end][:LINE_CHARACTERS]
        known = _look_up(line := _LABEL.sub("", form.decode(errors="replace")))
        if TRACEBACK in line or (
            known and known.meaning != NOISE and (known.certain or known.meaning == ERROR)
        ):
            places[form] = zeroed.find(form)
    return places
