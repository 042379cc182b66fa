"""Why a job has not run, from mocks that answer in each scheduler's layout."""

import os

import pytest

from stepwire.srun.api.inquiry import ask_scheduler

LSF = (
    "Job <7>, User <me>, Project <default>, Sta\n" + " " * 21 + "tus <PEND>, Queue <normal>\n"
    " PENDING REASONS:\n Not enough job slot(s): 4 hosts;\n\n SCHEDULING PARAMETERS:\n"
)


@pytest.mark.parametrize(
    "scheduler, answers, reason",
    [
        ("lsf", {"bjobs": LSF}, "Not enough job slot(s): 4 hosts;"),
        ("lsf", {"bjobs": LSF}, "Job <7>, User <me>, Project <default>, Status <PEND>, Queue <normal>"),
        ("htcondor", {"condor_q": 'HoldReason = "no disk"\nOwner = "me"\n'}, 'HoldReason = "no disk"'),
        ("htcondor", {"condor_q": "", "condor_history": 'ExitCode = 127\nOwner = "me"\n'}, "ExitCode = 127"),
        (
            "slurm",
            {"scontrol": "JobId=7\n JobState=PENDING Reason=Priority\n"},
            "JobState=PENDING Reason=Priority",
        ),
        ("slurm", {"scontrol": "", "sacct": "FAILED|127:0\n"}, "FAILED|127:0"),
        ("moab", {"checkjob": "job 7\nBLOCK MSG: over the limit\n"}, "BLOCK MSG: over the limit"),
        ("oar", {"oarstat": "Job_Id: 7\n    message = no resources\n"}, "message = no resources"),
    ],
)
def test_the_reason_is_picked_from_the_answer(tmp_path, monkeypatch, scheduler, answers, reason):
    for command, answer in answers.items():
        (tmp_path / command).write_text(f"#!/bin/sh\nprintf %s '{answer}'\n")
        (tmp_path / command).chmod(0o755)
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    said = ask_scheduler(scheduler, "7")
    assert reason in said and len(said) <= 3
