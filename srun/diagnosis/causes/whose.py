"""Whose fault an error or a signal is, and what to type next."""

import re
import signal
from functools import lru_cache

from stepwire.srun.diagnosis.verdict import Party

Whose = tuple[Party, tuple[str, ...]]

MEMORY: Whose = ("limit", ("sacct -j {job} -o JobID,ReqMem,MaxRSS",))
DISK = "df -h"
"""How the advice on a full disk begins."""
NCCL_LOG = "export NCCL_DEBUG=INFO"
CHECK_COLLECTIVES = "export TORCH_DISTRIBUTED_DEBUG=DETAIL"
_BLOCKING = "export CUDA_LAUNCH_BLOCKING=1"
_GPUS = "srun nvidia-smi -L"
_OWN_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)
_BUG = re.compile(
    r"\b(Key|Type|Attribute|Name|Index|ModuleNotFound|FileNotFound|Syntax|NotImplemented)Error\b"
)
_NAME = re.compile(r"(?<!\w)'[^' ]+'|\"[^\" ]+\"|(?<!\S)(?!/dev/shm|NET/|Input/)[\w.~-]*/\S+")
"""A path or a quoted name may have any word in it."""

# The first row that matches decides. `node` is only for what an administrator would take a node out for.
_ROWS: tuple[tuple[Whose, str], ...] = (
    (
        ("node", ()),
        r"uncorrectable (ECC|NVLink) error(?!s?\W+0$)|Error_?ECC_?Uncorrectable|fallen off the bus"
        r"|GPU is lost|\bXid\W+(\(.*?\): )?(48|64|74|79|94|95)\b|Unable to determine the device handle"
        r"|async (fatal )?event.*(port error|catastrophic error)",
    ),
    (
        ("limit", ("df -h /dev/shm",)),
        r"/dev/shm.*No space|(insufficient|creating|out of|extend) shared memory",
    ),
    (("limit", ("ulimit -l", "--propagate=NONE")), r"ibv_(reg_mr|create_[cq][qp])|locked memory"),
    (("limit", ("export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",)), r"(CUDA|HIP) out of memory"),
    (("limit", ()), r"(cuda|hip).{0,30}(out.of.memory|alloc)|ALLOC_FAILED|RESOURCE_?EXHAUSTED|OOM when"),
    (
        MEMORY,
        r"out.?of.?memory|MemoryError|bad_alloc|(can ?not|can't|unable to|failed to|error) allocat"
        r"|(?-i:\bOOM\b)|(insufficient|not enough) (virtual )?memory|memory (exhausted|allocation)",
    ),
    (
        ("limit", ("df -h .", "quota -s")),
        r"No space left|quota exceeded|exceeded.*quota|inline_container.*(unexpected pos|failed writing)",
    ),
    (
        ("limit", ("ulimit -a",)),
        r"Too many open files|start new thread|fork: .*unavailable|size limit exc|File too large",
    ),
    (
        ("code", (_BLOCKING,)),
        r"device-side assert|illegal memory access|misaligned address|block: \[.*Assert",
    ),
    (("code", (_GPUS,)), r"Duplicate GPU|invalid device ordinal"),
    (("code", (NCCL_LOG,)), r"ncclInvalid|invalid usage"),
    (
        ("unknown", ("export AMD_SERIALIZE_KERNEL=3",)),
        r"Memory access fault by GPU|GPU Hang|HSA_STATUS_ERROR",
    ),
    (("unknown", (_BLOCKING,)), r"unspecified launch failure|CUDA error: unknown|_STATUS_(EXEC|INTERNAL)"),
    (("unknown", (NCCL_LOG,)), r"NCCL|NET/(IB|OFI)"),
    (
        ("unknown", (_GPUS,)),
        r"busy or unavailable|CUDA (driver|unknown)|No (CUDA|HIP|NVIDIA)[ -]",
    ),
    (
        ("unknown", ()),
        r"Input/output error|Stale file handle|Transport endpoint|Bus error|SIGBUS|Address already in use"
        r"|timed out|(?-i:Timeout)|Connection ?(reset|refused|error|abort)|unreachable|name resolution"
        r"|\b50[234] Server Error|HTTP\D{0,9}50[234]|(?-i:\bKilled\b)|SIG(KILL|TERM)|MPI_Init",
    ),
)


@lru_cache(maxsize=256)
def whose(text: str, otherwise: Party = "code") -> Whose:
    """Of what a program has said."""
    words = "" if _BUG.search(text) else _NAME.sub("", text)
    return next((row for row, pattern in _ROWS if re.search(pattern, words, re.IGNORECASE)), (otherwise, ()))


def whose_signal(number: int, *, out_of_memory: bool = False) -> Whose:
    if out_of_memory:
        return MEMORY
    return "code" if number in _OWN_SIGNALS else "unknown", MEMORY[1] * (number == signal.SIGKILL)
