"""Telling workers' lines apart by what stands before them."""

import re

from stepwire.srun.diagnosis.read.closings import without_script
from stepwire.srun.diagnosis.transcript import Transcript
from stepwire.srun.error_lines import STAMP

_PREFIX = re.compile(r"^(?:(?![A-Z]+:? )\S{1,60} )?(?:\[[a-z]+\d+\]:)?\[rank(\d{1,9})\]: ?", re.MULTILINE)
_LOCAL_PREFIX = re.compile(r"\[default\d+\]:")
_OUTER_STAMP = re.compile(rf"^{STAMP}(?: |Traceback|\[rank|srun: )", re.MULTILINE)
_STAMP = re.compile(f"^{STAMP}", re.MULTILINE)


def by_prefix(transcript: Transcript) -> dict[int | None, Transcript]:
    """PyTorch puts [rank3]: before the lines of a traceback and of its own log, perhaps behind a time."""
    if "# LSBATCH" in transcript.text or (":" in transcript.text and _OUTER_STAMP.search(transcript.text)):
        stamped, transcript = transcript, Transcript()
        for text, time_ns in stamped.pieces(0, stamped.size):
            transcript.add(without_script(_STAMP.sub("", text)), time_ns)
    if "[rank" not in transcript.text and "[default" not in transcript.text:
        return {None: transcript}
    parts: dict[int | None, Transcript] = {}
    for line, time_ns in transcript.lines():
        prefix = _PREFIX.match(line)
        rank = int(prefix[1]) if prefix else None
        if rank not in parts:
            parts[rank] = Transcript()
        prefix = prefix or _LOCAL_PREFIX.match(line)
        parts[rank].add(line[prefix.end() if prefix else 0 :] + "\n", time_ns)
    return parts
