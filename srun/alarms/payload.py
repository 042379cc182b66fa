"""What a hook and `wait` are told: the verdict of `why`, as it may be sent on, and small."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from stepwire.daemons.host.masking import Masker
from stepwire.daemons.host.secrets import fingerprints
from stepwire.daemons.store.catalog import Catalog
from stepwire.schemas.ids import BATCH
from stepwire.schemas.jobs import UNKNOWN, Job
from stepwire.schemas.steps import StepState
from stepwire.schemas.text import printable
from stepwire.srun.alarms.shortening import shortened
from stepwire.srun.alarms.text import text_of
from stepwire.srun.comparison.compare import mention_changes
from stepwire.srun.diagnosis.diagnose import diagnose
from stepwire.srun.diagnosis.render.result import Diagnosis
from stepwire.srun.diagnosis.render.screen import as_data
from stepwire.srun.diagnosis.verdict import Verdict
from stepwire.srun.foresight.forecast import Forecast
from stepwire.srun.logfiles.catalog import files_of
from stepwire.srun.progress.journals import recent_progress
from stepwire.srun.progress.result import Position
from stepwire.srun.reading.sendable import masker_of, sendable, withheld_notes
from stepwire.srun.reading.targets import Target

Payload = dict[str, Any]

_SEARCHED_STEPS = 4


class Occasion(Struct, frozen=True, kw_only=True):
    """What has happened, as far as the diagnosis does not know it."""

    event: str
    id: str
    """As commands take it: 12, 7_3, or 12.0."""
    state: str | None = None
    """Where the job's own would mislead."""
    hung: bool | None = None
    stall: str = ""
    """The words of a judge who has saved no evidence."""
    line: dict[str, Any] | None = None
    forecasts: Sequence[Forecast] = ()
    notes: Sequence[str] = ()


class Explained(Struct, frozen=True):
    job: Job
    diagnosis: Diagnosis
    masker: Masker
    progress: Payload | None = None


def explain(
    target: Target, environments: Iterable[Mapping[bytes, bytes]] = (), *, stacks: bool | None = None
) -> Explained:
    """The look pauses nothing, starts no step and saves nothing."""
    masker = masker_of(target, environments)
    target = sendable(target, masker)
    job, diagnosis = diagnose(target, stacks=stacks, asked=False)
    diagnosis.notes += withheld_notes(diagnosis.steps)
    mention_changes(diagnosis, target, job, named=False)
    progress = None if diagnosis.array else _last_progress(target.catalog, diagnosis.steps)
    return Explained(job, diagnosis, masker, progress)


def unexplained(job: int, reason: str, environments: Iterable[Mapping[bytes, bytes]] = ()) -> Explained:
    """The event is still worth telling."""
    reason = printable(reason)
    return Explained(
        Job(id=job, name="", user="", kind="", state=UNKNOWN),
        Diagnosis(verdict=Verdict(kind="unknown", summary=f"no verdict: {reason}"), notes=[reason]),
        Masker(map(fingerprints, environments)),
    )


def _last_progress(catalog: Catalog, steps: Sequence[StepState]) -> Payload | None:
    """Of the step that wrote last, among those that tell of any."""

    def recency(state: StepState) -> tuple[bool, int]:
        times_ns = (stream.last_output_ns for stream in state.streams.values())
        return state.info.key.step != BATCH, max(times_ns, default=0)

    for state in sorted(steps, key=recency, reverse=True)[:_SEARCHED_STEPS]:
        key = state.info.key
        if key not in catalog.steps(key.job):  # the job's own file was read in its place
            continue
        position = recent_progress(catalog.reader(key)).position()
        if files_of(catalog, key.job):  # its times are made up
            position = replace(position, rate=None)
        if position.step is not None or position.loss is not None:
            return _numbers(position) | {"text": ", ".join(position.words(running=False))}
    return None


def _numbers(position: Position) -> Payload:
    """JSON has no NaN."""
    values = {name: getattr(position, name) for name in ("step", "total", "rate", "loss")}
    return {name: None if each is None or not math.isfinite(each) else each for name, each in values.items()}


def _verdict(verdict: Verdict, occasion: Occasion, forecasts: Sequence[Forecast]) -> Verdict:
    if occasion.stall and verdict.kind in ("healthy", "unknown"):
        verdict = replace(
            verdict, kind="hang" if occasion.hung else "unknown", summary=occasion.stall, evidence=[]
        )
    return replace(
        verdict,
        evidence=[*verdict.evidence, *(each.text for each in forecasts)],
        advice=[*(line for each in forecasts for line in each.advice), *verdict.advice],
    )


def payload(occasion: Occasion, explained: Explained) -> Payload:
    job, diagnosis = explained.job, explained.diagnosis
    known = {each.resource for each in diagnosis.forecasts}
    forecasts = [each for each in occasion.forecasts if each.resource not in known]
    diagnosis = replace(
        diagnosis,
        verdict=_verdict(diagnosis.verdict, occasion, forecasts),
        forecasts=[*diagnosis.forecasts, *forecasts],
        notes=[*occasion.notes, *diagnosis.notes],
    )
    data = as_data(job, diagnosis) | {
        "event": occasion.event,
        "id": occasion.id,
        "name": printable(explained.masker.text(job.name)),
        "state": occasion.state or job.state,
        "progress": explained.progress,
    }
    data |= {
        key: each for key, each in (("hung", occasion.hung), ("line", occasion.line)) if each is not None
    }
    data = explained.masker.data(data)  # first, since half a secret would not be recognised
    return shortened(data | {"text": text_of(data)})
