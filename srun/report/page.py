"""The page: a verdict, a timeline, plots, groups of tasks, usage, logs, and what it leaves out."""

import base64
import hashlib
import os
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from importlib.resources import files

from stepwire.daemons.host.masking import Masker
from stepwire.fabric.render.labels import stream_name
from stepwire.schemas.hostlist import natural_key
from stepwire.schemas.ids import BATCH, StepKey
from stepwire.schemas.jobs import Job
from stepwire.schemas.ranks import format_ranks
from stepwire.schemas.text import age_text, clip, counted, printable, size_text
from stepwire.srun.diagnosis.read.groups import Group
from stepwire.srun.diagnosis.read.stacks import describe, is_bystander, short_frame
from stepwire.srun.diagnosis.render.groups import job_list, node_list, task_list
from stepwire.srun.diagnosis.render.result import Diagnosis
from stepwire.srun.diagnosis.render.screen import headline_of
from stepwire.srun.logfiles.inputs import LogInput
from stepwire.srun.progress.plot import Chart
from stepwire.srun.progress.scales import names_of, warnings_on
from stepwire.srun.reading.sendable import withheld_notes
from stepwire.srun.report import figures
from stepwire.srun.report.markup import Html, block, masked, tag
from stepwire.srun.report.survey import Log, Survey
from stepwire.srun.report.usage import section as usage_section
from stepwire.srun.story.attempts import Attempt, story_lines
from stepwire.srun.usage.types import Usage

_LOGS_BYTES = 7_500_000
_LOGS = 2048
_GROUPS = 16
_STACKS = 4
_FRAMES = 30
_NOTICES = 30
_ATTEMPTS = 50
_LINE_CHARACTERS = 600
_TONES = {"healthy": "good", "error": "bad", "killed": "bad", "hang": "bad", "diverged": "bad"}


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _items(lines: list[str]) -> Html:
    return tag("ul", *(tag("li", clip(printable(line), _LINE_CHARACTERS)) for line in lines))


class ReportPage:
    def __init__(
        self,
        job: Job,
        diagnosis: Diagnosis,
        survey: Survey,
        masker: Masker,
        usage: Usage | None,
        story: Sequence[Attempt] = (),
    ) -> None:
        self._usage, self._story = usage, story
        self._masker = masker
        self._job = job
        self._diagnosis = diagnosis
        self._survey = survey
        self._left_out = [f"Output {note}." for note in withheld_notes(survey.states.values())]
        self._labelled_files = {log.file for log in survey.logs.values() if not survey.is_unlabelled(log)}
        self._is_of_several_files = job.kind == "file" and survey.has_several_logs
        shared = os.path.commonprefix([file.name for file in survey.file_bytes])
        self._folder = shared[: shared.rfind("/") + 1]
        ranks = set(diagnosis.verdict.ranks)
        odd = [diagnosis.members[index] for group in diagnosis.groups if group.odd for index in group.tasks]
        odd_members = {
            (each.step, each.task) for each in odd if diagnosis.array and diagnosis.verdict.kind == "error"
        }
        self._blamed = {
            log
            for log in survey.logs.values()
            if str(log.state.info.key) == diagnosis.verdict.step
            and (log.state.info.mixed or (log.worker if log.state.workers else log.task) in ranks)
        } | {
            log
            for log in survey.logs.values()
            if (log.state.info.key, log.task) in odd_members and not log.state.workers
        }

    def html(self) -> str:
        script = _asset("page.js")
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
        sections = [self._verdict(), self._attempts(), self._timeline(), self._plots(), self._groups()]
        sections += [usage_section(self._usage, self._left_out) if self._usage else Html(), self._notices()]
        body = tag("main", self._header(), *sections, self._logs(), self._omissions())
        title, body = (masked(each, self._masker.text) for each in (tag("title", self._title()), body))
        return (
            '<!doctype html><html lang="en"><head><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
            f"{title}<style>{_asset('page.css')}</style></head>"
            f"<body>{body}<script>{script}</script></body></html>\n"
        )

    def _attempts(self) -> Html:
        lines = story_lines(self._story, _ATTEMPTS)
        return tag("section", tag("h2", "Attempts"), _items(lines)) if lines else Html()

    def _title(self) -> str:
        job, name = self._job, clip(printable(self._masker.text(self._job.name)), 80)
        if job.kind == "file":
            return name
        array = job.array if len(self._survey.jobs) > 1 else None
        return f"Array {array.job} · {name}" if array else f"Job {job.display_id} · {name}"

    def _header(self) -> Html:
        survey = self._survey
        states = list(survey.states.values())
        steps = [state for state in states if state.info.key.step != BATCH] or states
        facts = {"Output": size_text(sum(log.size for log in survey.logs.values()))}
        if states and not survey.files:
            attempt = max(key.attempt for key in survey.states)
            facts = {
                "Started": time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(survey.started_ns / 1e9)),
                "Duration": age_text((survey.ended_ns - survey.started_ns) / 1e9),
                "Nodes": str(len({source.node for state in states for source in state.sources})),
                "Ranks": str(sum(len(state.workers) or state.info.task_count for state in steps)),
                **({"Attempt": str(attempt)} if self._job.attempt and len(survey.jobs) == 1 else {}),
                **facts,
            }
        running = not all(state.outcome for state in states)
        if len(survey.runs) == 1 and (words := survey.runs[0].position.words(running)):
            facts["Progress"] = ", ".join(words)
        jobs = survey.jobs.values() if len(survey.jobs) > 1 else [self._job]
        tally = Counter(each.state for each in jobs if each.kind != "file")
        badges = [
            f"{count} {state}" if len(survey.jobs) > 1 else state for state, count in sorted(tally.items())
        ]
        return tag(
            "header",
            tag("h1", self._title(), *(Html(f" {tag('span.badge', state)}") for state in badges)),
            tag("dl.facts", *(tag("div", tag("dt", name), tag("dd", text)) for name, text in facts.items())),
        )

    def _verdict(self) -> Html:
        verdict = self._diagnosis.verdict
        return tag(
            f"section.verdict.{_TONES.get(verdict.kind, 'warn')}",
            tag("span.badge", verdict.kind),
            tag("h2", clip(verdict.summary, _LINE_CHARACTERS)),
            _items(verdict.details[:_NOTICES]),
            *(
                tag("p.faint", clip(printable(f"Note: {note}"), _LINE_CHARACTERS))
                for note in self._diagnosis.notes
            ),
        )

    def _file_name(self, file: LogInput) -> str:
        return clip(file.name.removeprefix(self._folder), 80)

    def _who(self, logs: list[Log]) -> str:
        first, jobs = logs[0], self._survey.jobs
        if first.task is None:
            return stream_name(first.state, first.stream) + (f" and {len(logs) - 1} more" * (len(logs) > 1))
        if self._job.kind == "file" and first.file and self._survey.is_unlabelled(first):
            name = self._file_name(first.file)
            if first.file in self._labelled_files:
                name = f"other lines of {name}" if self._is_of_several_files else "other lines"
            return name + f" and {len(logs) - 1} more" * (len(logs) > 1)
        if first.state.info.mixed:
            return f"all tasks of step {first.state.info.key}"
        keys: dict[StepKey, list[int]] = defaultdict(list)
        for log in logs:
            keys[log.state.info.key] += [] if log.task is None else [log.task]
        key = first.state.info.key
        who = "batch script" if key.step == BATCH else task_list(sorted({*sum(keys.values(), [])}))
        if workers := sorted({log.worker for log in logs if log.worker is not None}):
            who = f"rank {clip(format_ranks(workers), 32)}"
        elif first.state.workers and key.step != BATCH:
            who = "launcher" + "s" * (len(logs) > 1)
        if self._is_of_several_files and first.file:
            others = len({log.file for log in logs}) - 1
            who += f" of {self._file_name(first.file)}" + f" and {others} more" * bool(others)
        elif key.step != BATCH and len({each.step for each in self._survey.states} - {BATCH}) > 1:
            who += f" of step {key.step}"
        if len(jobs) > 1:
            members = clip(job_list([jobs[each.job].display_id for each in keys]), 32)
            return f"{members} {who}" if any(each.step != BATCH for each in self._survey.states) else members
        nodes = {log.state.node_of(log.stream) for log in logs} - {""}
        return who + node_list(sorted(nodes, key=natural_key))

    def _timeline(self) -> Html:
        files, lanes = self._survey.files, figures.lanes_of(self._survey, self._blamed)
        if files:
            self._left_out.append("Times: a log file does not say when its lines were written.")
        if not lanes or (files and not self._survey.file_bytes):
            return Html()
        if len(lanes) > figures.LANES:
            self._left_out.append(f"{counted(len(lanes) - figures.LANES, 'row')} of the timeline.")
        return tag(
            "section", tag("h2", "Timeline"), *figures.timeline(self._survey, lanes, self._who, self._blamed)
        )

    def _plots(self) -> Html:
        survey = self._survey
        runs = [run for run in survey.runs if run.series][: figures.CURVES]
        series = {name: [run.series.get(name) for run in runs] for name in names_of(runs)}
        values = {
            name: [y for each in own if each for _, y in (*each.points, *each.not_finite)]
            for name, own in series.items()
        }
        # An array of jobs with one number each still has something to compare.
        names = [name for name in series if len(values[name]) > 1 and name != "epoch"]
        constants = [name for name in names[2:] if len(set(values[name])) == 1]
        names = [name for name in names if name not in constants]
        if names[figures.PLOTS :]:
            self._left_out.append(f"Plots of {clip(', '.join(names[figures.PLOTS :]), 200)}.")
        if sum(bool(run.series) for run in survey.runs) > len(runs):
            self._left_out.append(f"The curves of all but the first {len(runs)} jobs.")
        if not names:
            return Html()
        single = {name for name in names if all(each.count <= 1 for each in series[name] if each)}
        curves = runs if len(runs) > 1 and len(single) < len(names) else []
        remarks = [f"{run.name}: " * (len(runs) > 1) + each for run in runs for each in run.remarks]
        remarks += warnings_on(runs, names[: figures.PLOTS])
        remarks += [f"{name} stayed at {values[name][0]:g}" for name in constants[:_NOTICES]]

        def figure(name: str) -> Html:
            if name not in single:
                return figures.plot(name, Chart.of(series[name]))
            return figures.bars(
                name, {run.name: run.series[name].last or 0 for run in runs if name in run.series}
            )

        return tag(
            "section",
            tag("h2", "Progress"),
            tag("div.plots", *map(figure, names[: figures.PLOTS])),
            figures.legend(run.name for run in curves),
            _items(remarks),
        )

    def _groups(self) -> Html:
        groups = self._diagnosis.groups
        if groups[_GROUPS:]:
            self._left_out.append(f"{counted(len(groups) - _GROUPS, 'more group')} of tasks.")
        shown = [self._group(group) for group in groups[:_GROUPS]]
        return tag("section", tag("h2", "Errors and stacks"), *shown) if shown else Html()

    def _group(self, group: Group) -> Html:
        parts = [tag("h3", headline_of(group, self._diagnosis).lstrip("* "))]
        parts += [tag("pre", "\n".join(group.lines))] if group.lines else []
        whose: dict[str, list[int]] = defaultdict(list)
        for rank in self._diagnosis.ranks if group.stacks else ():
            if rank.probe and rank.probe.stacks and rank.number is not None:
                whose[describe(rank.probe.stacks[0])].append(rank.number)
        blamed = {place for place, ranks in whose.items() if {*ranks} & {*self._diagnosis.verdict.ranks}}
        distinct = {describe(each): each for each in group.stacks if each and not is_bystander(each)}
        stacks = sorted(distinct.items(), key=lambda each: each[0] not in blamed)
        for place, stack in stacks[:_STACKS]:
            who = f"rank {clip(format_ranks(whose[place]), 32)}: " if whose[place] else ""
            frames = [clip(short_frame(self._masker.text(frame)), 200) for frame in stack[:_FRAMES]]
            frames += [f"and {counted(len(stack) - _FRAMES, 'outer frame')}"] if stack[_FRAMES:] else []
            parts.append(
                tag(
                    "details",
                    tag("summary", f"{who}in {clip(self._masker.text(place), 200)}"),
                    tag("pre", "\n".join(frames)),
                    open="" if place in blamed else None,
                )
            )
        if stacks[_STACKS:]:
            parts.append(tag("p.faint", f"and {counted(len(stacks) - _STACKS, 'more stack')}"))
        return tag("div.group", *parts)

    def _notices(self) -> Html:
        remarks = list(dict.fromkeys(self._survey.remarks))
        if remarks[_NOTICES:]:
            self._left_out.append(
                f"Notices and gaps after the first {_NOTICES}: `stepwire verify` lists gaps."
            )
        return (
            tag("section", tag("h2", "Notices and gaps"), _items(remarks[:_NOTICES])) if remarks else Html()
        )

    def _logs(self) -> Html:
        logs = [log for log in self._survey.logs.values() if log.size]
        chosen = set(
            sorted(logs, key=lambda log: (log not in self._blamed, figures.ending(log)[1] != "bad"))[:_LOGS]
        )
        shown = [log for log in logs if log in chosen]
        room = _LOGS_BYTES // max(1, len(shown))
        entries = [self._log(log, room) for log in shown]
        if len(shown) < len(logs):
            self._left_out.append(f"The logs of {counted(len(logs) - len(shown), 'task')}.")
        if skipped := [log.skipped_bytes for log in shown if log.skipped_bytes]:
            self._left_out.append(f"The middle of {counted(len(skipped), 'log')}: {size_text(sum(skipped))}.")
        silent = [
            log
            for log in self._survey.logs.values()
            if not (log.size or log.withheld) and log.state.info.key.step != BATCH
        ]
        mute = sum(log.worker is not None or not log.state.workers for log in silent)
        search = Html('<input id="search" type="search" placeholder="Search the logs" aria-label="Search">')
        return tag(
            "section",
            tag("h2", "Logs"),
            search,
            tag("p.faint", id="tally", aria_live="polite"),
            *entries,
            tag("p.faint", f"{counted(mute, 'rank')} wrote nothing." if mute else ""),
        )

    def _log(self, log: Log, room_bytes: int) -> Html:
        words, tone = figures.ending(log)
        badge = tag(f"span.badge.{tone}", words) if words and self._job.kind != "file" else ""
        summary = tag("summary", f"{self._who([log])} ", badge, tag("span.faint", f" {size_text(log.size)}"))
        while True:
            parts = [block(log.start + log.end)]
            if log.skipped_bytes:
                gap = tag("p.faint", f"{size_text(log.skipped_bytes)} left out")
                parts = [block(log.start), gap, block(log.end)]
            entry = tag("details.log", summary, tag("div", *parts))
            if len(entry.encode()) <= room_bytes or not (log.start or log.end):
                return entry
            log.halve()  # escaping can make text five times as long

    def _omissions(self) -> Html:
        always = [
            "Colours, and all but the last state of each progress bar.",
            "The environment and the command line, unless a task printed them.",
            "Secrets that were recognised. Stars stand in their place.",
        ]
        return tag(
            "section",
            tag("h2", "What this page leaves out"),
            _items(self._left_out + always),
            tag("p.faint", "Made by Stepwire. Its logs command has the exact output."),
        )
