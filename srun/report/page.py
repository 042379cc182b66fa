"""The page: a verdict, a timeline, plots, groups of tasks, usage, logs, and what it leaves out."""

import base64
import hashlib
import time
from collections import Counter
from importlib.resources import files

from stepwire.daemons.host.masking import Masker
from stepwire.schemas.ids import BATCH
from stepwire.schemas.text import age_text, clip, printable, size_text
from stepwire.srun.diagnosis.render.result import Diagnosis
from stepwire.srun.reading.sendable import withheld_notes
from stepwire.srun.report import groups, timeline, usage
from stepwire.srun.report.contents import Contents
from stepwire.srun.report.log_section import LogSection
from stepwire.srun.report.logs import PAGE_BYTES
from stepwire.srun.report.markup import LINE_CHARACTERS, Html, items, masked, tag
from stepwire.srun.report.names import LogNames, ShortPaths
from stepwire.srun.report.progress import Progress
from stepwire.srun.story.attempts import story_lines

_NOTICES = 30
_ATTEMPTS = 50
_LINKS = 8
_TONES = {"healthy": "good", "error": "bad", "killed": "bad", "hang": "bad", "diverged": "bad"}
_SCRIPTS = ("uPlot.iife.min.js", "charts.js", "table.js", "logs.js")
_ALWAYS_LEFT_OUT = (
    "Colours, and all but the last state of each progress bar.",
    "The environment and the command line, but for what differs between a sweep's members.",
    "Secrets that were recognised. Stars stand in their place.",
)


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


class ReportPage:
    def __init__(self, contents: Contents, masker: Masker, short: ShortPaths) -> None:
        self._contents, self._masker, self._short = contents, masker, short
        self._job, self._survey = job, survey = contents.job, contents.survey
        self._left_out = [f"Output {note}." for note in withheld_notes(survey.states.values())]
        self._array = job.array if len(survey.jobs) > 1 else None
        self._name = LogNames(survey, short)
        target = "FILE" if job.kind == "file" else self._array.job if self._array else job.display_id
        self._logs = LogSection(survey, self._name, masker, f"stepwire logs {target}")

    def html(self) -> str:
        script = f"/*\n{_asset('uPlot.LICENSE')}*/\n" + "\n".join(map(_asset, _SCRIPTS))
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
        start = (
            '<!doctype html><html lang="en"><head><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
            f"{self._sendable(tag('title', self._title()))}"
            f"<style>{_asset('uPlot.min.css')}{_asset('page.css')}</style></head>"
            f"<body><main>{self._sendable(Html(''.join(self._sections())))}"
        )
        end = f"</main>\n<script>{script}</script></body></html>\n"
        logs = self._logs.html(PAGE_BYTES - len(start.encode()) - len(end), self._left_out)
        return f"{start}{logs}{self._sendable(self._omissions())}{end}"

    def _sendable(self, markup: Html) -> Html:
        return masked(markup, lambda text: self._masker.text(self._short(text)))

    def _sections(self) -> list[Html]:
        contents, left_out = self._contents, self._left_out
        progress = Progress(contents.runs, contents.sweep, left_out)
        anchors = {link.log.key.job: anchor for link, anchor in reversed(self._logs.links())}
        stacks = groups.section(contents.diagnosis, self._masker, left_out) if contents.diagnosis else Html()
        story = story_lines(contents.story, _ATTEMPTS)
        return [
            self._header(),
            self._verdict(contents.diagnosis, stacks) if contents.diagnosis else Html(),
            tag("section", tag("h2", "Attempts"), items(story)) if story else Html(),
            progress.table(anchors),
            progress.plots(),
            timeline.section(self._survey, self._name, left_out),
            stacks,
            usage.section(contents.usage, left_out) if contents.usage else Html(),
            self._notices(),
        ]

    def _title(self) -> str:
        job, name = self._job, printable(self._masker.text(self._short(self._job.name)))
        if job.kind == "file":
            return clip(name, 80)
        name = clip(name.rpartition("/")[2] if name.startswith(("/", "~/")) else name, 80)
        return f"Array {self._array.job} · {name}" if self._array else f"Job {job.display_id} · {name}"

    def _header(self) -> Html:
        survey, runs = self._survey, self._contents.runs
        states = list(survey.states.values())
        steps = [state for state in states if state.info.key.step != BATCH] or states
        facts = {}
        if states:
            attempt = max(key.attempt for key in survey.states)
            facts = {
                "Started": time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(survey.started_ns / 1e9)),
                "Duration": age_text((survey.ended_ns - survey.started_ns) / 1e9),
                "Nodes": str(len({source.node for state in states for source in state.sources})),
                "Ranks": str(sum(len(state.workers) or state.info.task_count for state in steps)),
                **({"Attempt": str(attempt)} if self._job.attempt and len(survey.jobs) == 1 else {}),
            }
        if survey.jobs:
            facts["Output"] = size_text(sum(survey.files.sizes.values()) or sum(e.size for e in survey.logs))
        if len(runs) == 1 and (
            words := runs[0].position.words(self._job.kind != "file" and self._job.active)
        ):
            facts["Progress"] = ", ".join(words)
        jobs = survey.jobs.values() if self._array else [self._job]
        tally = Counter(each.state for each in jobs if each.kind != "file")
        badges = [f"{count} {state}" if self._array else state for state, count in sorted(tally.items())]
        return tag(
            "header",
            tag("h1", self._title(), *(Html(f" {tag('span.badge', state)}") for state in badges)),
            tag("dl.facts", *(tag("div", tag("dt", name), tag("dd", text)) for name, text in facts.items())),
        )

    def _verdict(self, diagnosis: Diagnosis, stacks: Html) -> Html:
        verdict = diagnosis.verdict
        members = [each.strip() for each in diagnosis.array.lines(LINE_CHARACTERS)] if diagnosis.array else []
        links = [
            tag(
                "a",
                f"{self._name([link.log])}: "
                + ("the log's end" if link.offset is None else "show in its log"),
                href=f"#{anchor}",
            )
            for link, anchor in self._logs.links()[:_LINKS]
        ]
        if f'id="{groups.BLAMED_STACK}"' in stacks:
            links.append(tag("a", "show the stack", href=f"#{groups.BLAMED_STACK}"))
        return tag(
            f"section.verdict.{_TONES.get(verdict.kind, 'warn')}",
            tag("span.badge", verdict.kind),
            tag("h2", clip(self._short(verdict.summary), LINE_CHARACTERS)),
            items([*verdict.details[:_NOTICES], *(each.replace(": see --json", "") for each in members)]),
            tag("p.links", *links) if links else "",
            *(tag("p.faint", clip(printable(f"Note: {note}"), LINE_CHARACTERS)) for note in diagnosis.notes),
        )

    def _notices(self) -> Html:
        remarks = list(dict.fromkeys(self._survey.remarks))
        if remarks[_NOTICES:]:
            self._left_out.append(
                f"Notices and gaps after the first {_NOTICES}: `stepwire verify` lists gaps."
            )
        return tag("section", tag("h2", "Notices and gaps"), items(remarks[:_NOTICES])) if remarks else Html()

    def _omissions(self) -> Html:
        return tag(
            "section",
            tag("h2", "What this page leaves out"),
            items([*self._left_out, *_ALWAYS_LEFT_OUT]),
            tag("p.faint", "Made by Stepwire, whose logs command has the exact output. Plots by uPlot."),
        )
