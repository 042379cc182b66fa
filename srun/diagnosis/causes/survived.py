"""What has not stopped the step and is still worth a line. These never decide."""

import re

from stepwire.schemas.text import counted
from stepwire.srun.diagnosis.causes import crashed_child
from stepwire.srun.diagnosis.causes.finding import Finding, Findings
from stepwire.srun.diagnosis.read.facts import Facts
from stepwire.srun.diagnosis.read.ranks import Rank
from stepwire.srun.diagnosis.read.whereabouts import samples

_DEBUGGER_PROMPTS = ("(Pdb)", "ipdb>", "(gdb)")


def _who(rank: Rank) -> str:
    return "the script" if rank.is_script else "a task" if rank.number is None else f"rank {rank.number}"


def find(facts: Facts) -> Findings:
    remarks = []
    for rank in facts.look.running if facts.look else ():
        in_debugger = any(
            re.search(r"/(pdb|bdb)\.py:", frame) for stack in samples(rank)[-1:] for frame in stack
        )
        if in_debugger or rank.last_line.strip().endswith(_DEBUGGER_PROMPTS):
            remarks = [f"{_who(rank)} waits in a debugger: look for a breakpoint()"]
    errors = [
        (error, rank)
        for rank in facts.ranks
        for error in rank.errors
        if error.certain and not error.is_footer
    ]
    crashes = [each for each in errors if each[0].is_fatal and not each[0].consequence]
    if facts.completed and errors:
        error, rank = (crashes or errors)[-1]
        crashed = f"its exit code was 0, but a thread or process of {_who(rank)} crashed"
        words = crashed if crashes else f"it survived {counted(len(errors), 'error')}, as in {_who(rank)}"
        remarks.append(f"{words}: {error.text}")
    elif facts.now and crashes and not facts.faults:
        error, rank = crashes[-1]
        remark = f"a thread or a child of {_who(rank)} has crashed: {error.text}"
        yield Finding("unknown", [], "", remark=remark, source=crashed_child.SOURCE)
    for remark in remarks:
        yield Finding("unknown", [], "", remark=remark)
