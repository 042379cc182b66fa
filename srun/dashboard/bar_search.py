"""Searching the states that a bar has drawn over, which no pane shows."""

from collections.abc import Generator

from stepwire.fabric.render.states import StateCutter
from stepwire.schemas.ids import is_stderr
from stepwire.srun.dashboard.query import Query
from stepwire.srun.dashboard.steps import PaneScope, Steps
from stepwire.srun.progress.journals import frames_between


def first_state_with(
    steps: Steps, scope: PaneScope, query: Query, stderr_only: bool
) -> Generator[None, None, str | None]:
    for share in steps.shares(scope):
        cutters = {
            stream: StateCutter() for stream in share.streams() if is_stderr(stream) or not stderr_only
        }
        for frame in frames_between(share.journal.reader, 0, share.journal.end):
            if (cutter := cutters.get(frame.stream)) and b"\r" in (states := cutter.feed(frame.data)):
                text = states.replace(b"\r", b"\n").decode(errors="replace")
                if numbers := query.lines_in(text):
                    return text.split("\n")[numbers[0]]
            yield None
    return None
