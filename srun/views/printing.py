"""Printing a job's records as text, a frame at a time."""

import os
from contextlib import closing

from stepwire.fabric.net.watch import LinkChange
from stepwire.fabric.render.lines import Sink
from stepwire.fabric.render.printer import Printer
from stepwire.schemas.ids import is_file, is_stderr, rank_of
from stepwire.schemas.steps import StepState
from stepwire.srun.console.screen import Screen, die_of_broken_pipe
from stepwire.srun.reading.following import Following
from stepwire.srun.reading.missing import missing_notes
from stepwire.srun.views.clean import CleanSink
from stepwire.srun.views.labelling import Labeller, Style, has_one_author


def print_frames(following: Following, style: Style) -> None:
    screen = Screen(die_of_broken_pipe)
    stdout, stderr = (
        CleanSink(sink, following.selection.pattern, following.follow) if style.clean else sink
        for sink in (screen.stdout, screen.stderr)
    )

    def route(state: StepState, stream: int) -> Sink | None:
        if not following.selection.covers(state, stream):
            return None
        return stderr if is_stderr(stream) and not style.errors_on_stdout else stdout

    printer = Printer(
        route,
        Labeller(following, style, os.isatty(1)),
        lambda state, item, text: screen.say(f"stepwire: {text}"),
        lone=lambda state, stream: not is_file(stream) and has_one_author(following, state),
        live=following.follow,
        keep=lambda frame: following.selection.covers_rank(rank_of(frame.stream, frame.rank)),
    )
    with closing(following), closing(screen), closing(stderr), closing(stdout):
        for note in missing_notes(following.target):
            screen.say(f"stepwire: {note}")
        for news in following:
            if isinstance(news, LinkChange):
                screen.say(f"stepwire: {news.text}")
            elif news:
                printer.show(news)
