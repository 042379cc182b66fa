"""A run's samples as series, in bounded memory, and what they say about it. No I/O."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from msgspec.structs import replace

from stepwire.srun.progress.axes import Placement
from stepwire.srun.progress.names import is_evaluation, is_loss, is_record, is_whole_loss
from stepwire.srun.progress.result import Position, RunCurves, Series
from stepwire.srun.progress.samples import Loop, Sample
from stepwire.srun.progress.scales import higher_is_better
from stepwire.srun.progress.scanning import is_same_total
from stepwire.srun.progress.slowdown import Slowdown, slowdown_in
from stepwire.srun.progress.spikes import spike_in
from stepwire.srun.progress.thinning import Point
from stepwire.srun.progress.tracks import Track

_LONG_TRACKS = 128
_LONG_WRITERS = 2
_LONG_ROOM = 2048
_SHORT_ROOM = 64
_TRACKS = 8192
_WAITING_SAMPLES = 16_384
_NAMES = 256
_NAMESAKES = 8
_CURVE_POINTS = 3


class RunProgress:
    """Add all samples, then ask. Of the writers of one loop, the one that says most speaks for the run."""

    def __init__(self, samples: Iterable[Sequence[Sample]] = ()) -> None:
        self._tracks: dict[object, list[Track]] = defaultdict(list)
        """By writer and wording."""
        self._waiting: dict[Loop, list[Sample]] = {}
        self._writers: Counter[object] = Counter()
        self._all: list[Track] = []
        self._long_tracks = self._unsettled = 0
        for each in samples:
            self.add(each)

    def add(self, samples: Sequence[Sample]) -> None:
        waiting = self._waiting
        for each in samples:
            try:
                waiting[each.loop].append(each)
            except KeyError:
                if track := self._track(each.loop):
                    waiting[each.loop] = track.waiting
                    track.waiting.append(each)
        self._unsettled += len(samples)
        if self._unsettled > _WAITING_SAMPLES * (4 if len(self._all) > _LONG_TRACKS else 1):
            self._unsettled = 0
            waiting.clear()
            for track in self._all:
                track.settle()

    def _track(self, loop: Loop) -> Track | None:
        alike = self._tracks[loop.stream, loop.worker, loop.wording]
        fitting = [each for each in alike if is_same_total(each.loop.total, loop.total)]
        same_step = [each for each in fitting if _step(each.loop) == _step(loop)]
        # A later attempt may number its steps differently.
        if track := next(iter(same_step or [e for e in fitting if e.loop.attempt < loop.attempt][-1:]), None):
            track.loop = loop
            return track
        if len(self._all) >= _TRACKS:
            if not alike:
                del self._tracks[loop.stream, loop.worker, loop.wording]
            return None
        self._writers[_identity(loop)] += 1
        is_first = self._writers[_identity(loop)] <= _LONG_WRITERS or not (loop.worker or loop.stream)
        has_loss = is_loss(loop.wording[2]) or loop.is_bar or loop.source
        is_long = is_first and self._long_tracks < _LONG_TRACKS * (4 if has_loss else 1)
        self._long_tracks += is_long
        alike.append(track := Track(loop, _LONG_ROOM if is_long else _SHORT_ROOM))
        self._all.append(track)
        return track

    @cached_property
    def _settled(self) -> list[Track]:
        for track in self._all:
            track.settle(is_last=True)
        return [track for track in self._all if track.way.count]

    @cached_property
    def _sources(self) -> dict[str, tuple[Track, str]]:
        """For each series, its track and its name there."""
        givers: dict[str, dict[object, Track]] = defaultdict(dict)
        for track in self._settled:
            for name in track.columns if len(givers) < 16 * _NAMES else ():
                other = givers[name].setdefault(_identity(track.loop), track)
                if _voice(track, name) > _voice(other, name):
                    givers[name][_identity(track.loop)] = track
        givers.pop("rate", None)
        found = {}
        for name, tracks in givers.items():
            first, *others = sorted(tracks.values(), key=lambda each: _claim(each, name), reverse=True)
            found[name] = first, name
            for number, other in enumerate(others[:_NAMESAKES] if name != "epoch" else (), 2):
                if other.loop.key and _step(other.loop) != _step(first.loop) and other.count(name) > 1:
                    found.setdefault(f"{name}@{other.loop.key.step_name}", (other, name))
                elif other.count(name) >= _CURVE_POINTS and f"{name}_{number}" not in givers:
                    found[f"{name}_{number}"] = other, name
        return dict(sorted(found.items(), key=lambda item: -item[1][0].count(item[1][1]))[:_NAMES])

    @cached_property
    def _main(self) -> Track | None:
        """The one that counts the run's steps, not those of loading or evaluation."""
        counting = [
            track
            for track in self._settled
            if track.way.moves and not track.way.lent
            if track.way.moves > 1 or track.last.total or any(map(is_loss, track.columns))
        ]
        training = [each for each in self._settled if not each.loop.is_aside and _has_losses(each)]
        # Without a training, an evaluation or a download is all that there is to follow.
        counting = [each for each in counting if not each.loop.is_aside] or ([] if training else counting)
        reached = max((each.way.longest for each in training if not each.way.lent), default=0)
        counting = [each for each in counting if not _is_over(each, reached)] or counting
        busiest = max((track.way.moves for track in counting), default=0)

        def merit(track: Track) -> tuple[float, ...]:
            has_end, has_loss = bool(track.last.total), any(map(is_loss, track.columns))
            is_busy = track.way.moves * 4 >= busiest and track.way.moves > 1
            return self._is_redrawn(track), has_end and has_loss, is_busy, has_end, has_loss, track.way.moves

        return max(counting, key=merit, default=None)

    def _is_redrawn(self, track: Track) -> bool:
        """It is the bar from which a Trainer's records have their steps."""
        return track.loop.is_bar and track.last.total in self._totals_of_records

    @cached_property
    def _totals_of_records(self) -> set[float]:
        return {each.way.total for each in self._settled if each.loop.is_record}

    def position(self) -> Position:
        return self.curves().position

    def rates(self) -> list[Point]:
        return (self._main.shown_rates() or self._main.measured_rates()) if self._main else []

    def slowdown(self) -> Slowdown | None:
        if not (main := self._main):
            return None
        start = max((turn.index for turn in main.way.turns if turn.attempt), default=0)
        measured, shown = (
            [p for p in each if p.index >= start] for each in (main.measured_rates(), main.shown_rates())
        )
        return slowdown_in(measured, shown)

    @property
    def has_diverged(self) -> bool:
        return any(track.loss.first for track in self._settled)

    def divergence_text(self) -> str:
        found = []
        for track in self._settled:
            if track.loss.first:
                name, value, (index, sample) = track.loss.first
                placement = Placement(track.way)
                x = None if placement.axis == "sample" else placement.x(index, (sample.epoch, sample.step))
                if x is not None and track.way.is_shared:  # a rank that lags may have hidden the first
                    curve = placement.curve(track.columns[name].points()) if name in track.columns else []
                    good = max((at for at, y in curve if math.isfinite(y)), default=-math.inf)
                    x = min([x, *(at for at, _ in curve if at > good)])
                where = "" if x is None else f" at {placement.axis} {x:.10g}"
                found.append((placement.axis != "step", x or 0, f"{name} became {value}{where}"))
        return min(found)[2] if found else ""

    def _series(self) -> Iterator[Series]:
        placements: dict[Track, Placement] = {}

        def series(name: str, track: Track, points: Sequence[Point], count: int) -> Series:
            placement = placements.get(track) or placements.setdefault(track, Placement(track.way))
            curve = placement.curve(points)
            is_placed = placement.axis != "sample" and len(curve) > (2 if name == "rate" else 1)
            is_placed &= is_loss(name) or name == "rate"
            varies = len({x for x, _ in curve}) >= _CURVE_POINTS and len({y for _, y in curve}) > 1
            return Series(
                name=name,
                axis=placement.axis,
                points=[each for each in curve if math.isfinite(each[1])],
                not_finite=[each for each in curve if not math.isfinite(each[1])],
                borders=placement.borders,
                warnings=placement.warnings + self._rivals_of(name, track),
                count=count - len(points) + len(curve),
                is_curve=name != "epoch" and (varies or is_placed),
                source=track.loop.source,
            )

        for name, (track, own) in self._sources.items():
            yield series(name, track, track.columns[own].points(), track.count(own))
        if (main := self._main) and (rates := self.rates()):
            shown = main.columns.get("rate")
            yield series(
                "rate", main, shown.points() if shown else rates, shown.count if shown else len(rates)
            )

    def _rivals_of(self, name: str, track: Track) -> list[str]:
        """A warning, if another loop might as well have had the name."""
        rivals = [
            called
            for called, (other, own) in self._sources.items()
            if own == name != called and other.loop.is_aside <= track.loop.is_aside
            if other.count(own) >= _CURVE_POINTS
            if other.count(own) * 4 >= track.count(own) or other.way.moves and not other.way.lent
        ]
        return [f"other lines use the same name, and are kept apart as {', '.join(rivals)}"] if rivals else []

    def curves(self, name: str = "") -> RunCurves:
        main, rates = self._main, self.rates()
        step, total = (
            None if each is None else round(each)
            for each in ((main.last.step, main.last.total) if main else (None, None))
        )
        remarks = [str(each) for each in (self.divergence_text(), self.slowdown()) if each]
        run = RunCurves(
            name=name, position=Position(step, total, rates[-1].value if rates else None), remarks=remarks
        )
        series = [each for each in self._series() if each.points or each.not_finite]
        run = with_series(run, [each for each in series if not self._is_setting(each)] if main else series)
        if main and any(border.kind == "epoch" for each in series for border in each.borders):
            run = replace(run, position=replace(run.position, epoch=main.last.epoch))
        spike = spike_in(run.series[run.loss]) if run.loss else ""
        return replace(run, remarks=[*remarks, spike]) if spike else run

    def _is_setting(self, series: Series) -> bool:
        """One value throughout, on lines that count nothing and that are no results."""
        name = series.name
        is_result = is_evaluation(name) and any(y % 1 for _, y in series.points)
        if name not in self._sources or is_loss(name) or is_result or higher_is_better(name):
            return False
        track = self._sources[name][0]
        is_stepless = track.loop.wording[0] == "stepless" and "epoch" not in track.columns
        stands = track.way.moves == 1 and track.way.count > 1 and track is not self._main
        return (is_stepless or stands) and not series.not_finite and len({y for _, y in series.points}) == 1


def with_series(run: RunCurves, series: Sequence[Series]) -> RunCurves:
    """Chooses the training loss among them."""
    losses = [each for each in series if is_loss(each.name)]

    def merit(each: Series) -> tuple[int, ...]:
        is_training = not is_evaluation(each.name) and not is_record(each.name)
        is_total = "total" in each.name or each.name == "loss"
        return each.count >= _CURVE_POINTS, is_training, is_whole_loss(each.name), each.count, is_total

    loss = max(losses, key=merit, default=None)
    ordered = sorted(series, key=lambda each: (each is not loss, each.name != "rate", -each.count))
    return replace(
        run,
        series={each.name: each for each in ordered},
        loss=loss.name if loss else None,
        position=replace(run.position, loss=loss.last if loss else None),
    )


def _has_losses(track: Track) -> bool:
    return any(is_loss(name) and track.count(name) >= _CURVE_POINTS for name in track.columns)


def _is_over(track: Track, reached: float) -> bool:
    """It has ended, and the training has counted further."""
    return track.last.step == track.last.total and track.way.longest < reached and not _has_losses(track)


def _step(loop: Loop) -> int | None:
    return loop.key.step if loop.key else None


def _identity(loop: Loop) -> object:
    """What the writers of one loop share."""
    return _step(loop), loop.wording, loop.total


def _voice(track: Track, name: str) -> tuple[float, ...]:
    """A few more lines do not make up for a coarser curve."""
    weight = 1.1 if track.room == _LONG_ROOM and track.count(name) > _SHORT_ROOM else 1
    return track.count(name) * weight, track.room, -(track.loop.worker or 0), -track.loop.stream


def _claim(track: Track, name: str) -> tuple[int, ...]:
    """To a name that several loops use."""
    is_curve = track.count(name) >= _CURVE_POINTS
    return is_curve, not track.loop.is_aside, track.count(name), track.way.count - track.way.lent
