"""What a page calls files and logs."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping

from stepwire.schemas.hostlist import natural_key
from stepwire.schemas.ids import BATCH
from stepwire.schemas.ranks import format_ranks
from stepwire.schemas.text import clip, printable
from stepwire.srun.diagnosis.render.groups import job_list, node_list, task_list
from stepwire.srun.report.logs import Log
from stepwire.srun.report.survey import Survey

_LIST_CHARACTERS = 32


class ShortPaths:
    """The sender's folders are of no use to a reader. A file keeps those that tell it from the others."""

    def __init__(self, paths: Iterable[str], aliases: Mapping[str, str]) -> None:
        parts = {printable(path): printable(path).split("/") for path in paths if path not in aliases}
        counts = Counter(tuple(own[-n:]) for own in parts.values() for n in range(1, len(own) + 1))
        self._short = {printable(path): alias for path, alias in aliases.items()}
        for path, own in parts.items():
            kept = next((n for n in range(1, len(own)) if counts[tuple(own[-n:])] == 1), len(own))
            if kept < len(own):
                self._short[path] = "/".join(own[-kept:])
                # As in a list such as logs/rank[0-3].
                self._short[path.rstrip("0123456789") + "["] = self._short[path].rstrip("0123456789") + "["
        folders = sorted({os.path.dirname(each) for each in self._short}, key=len, reverse=True)
        self._hint = os.path.commonprefix(folders)
        longest_first = "|".join(map(re.escape, sorted(self._short, key=len, reverse=True)))
        self._pattern = re.compile(rf"(?<![\w/.-])(?:{longest_first})") if self._short else None

    def __call__(self, text: str) -> str:
        if self._pattern and self._hint in text:
            return self._pattern.sub(lambda path: self._short[path[0]], text)
        return text


class LogNames:
    def __init__(self, survey: Survey, short: ShortPaths) -> None:
        self._survey, self._short = survey, short
        self._labelled_files = {log.file for log in survey.logs if log.role != "unlabelled"}
        self._steps = {key.step for key in survey.states} - {BATCH}

    def __call__(self, logs: list[Log]) -> str:
        """Of one log, or of several that are alike."""
        first, jobs, several_files = logs[0], self._survey.jobs, self._survey.files.are_several
        files = {log.file for log in logs}
        file = clip(self._short(first.file), 80) + f" and {len(files) - 1} more" * (len(files) > 1)
        if first.role == "forwarded":
            return file
        if first.role == "unlabelled" and first.file in self._labelled_files:
            who = "other lines" + f" of {file}" * several_files
        elif first.role == "unlabelled":
            who = file if len(jobs) == 1 else ""
        else:
            who = self._ranks(logs) + f" of {file}" * several_files
            who += f" of step {first.key.step}" * (first.role != "script" and len(self._steps) > 1)
        if len(jobs) > 1:
            names = [*dict.fromkeys(jobs[log.key.job].display_id for log in logs)]
            is_alone = first.role == "script" and not self._steps
            return f"{clip(job_list(names), _LIST_CHARACTERS)} {who * (not is_alone)}".rstrip()
        return who + node_list(sorted({log.node for log in logs} - {""}, key=natural_key))

    def _ranks(self, logs: list[Log]) -> str:
        role, tasks = logs[0].role, sorted({log.task for log in logs if log.task is not None})
        if role == "worker":
            return f"rank {clip(format_ranks({log.worker or 0 for log in logs}), _LIST_CHARACTERS)}"
        return {
            "script": "batch script",
            "mixed": "all tasks",
            "launcher": "launcher" + "s" * (len(logs) > 1),
            "rest": f"other lines of {task_list(tasks)}",
        }.get(role, task_list(tasks))
