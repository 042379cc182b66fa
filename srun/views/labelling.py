"""The labels of `stepwire logs`: a time, a step, a task, and the node's colour."""

from msgspec import Struct

from stepwire.fabric.render.labels import SLURM_LABEL, Labels, clock_text
from stepwire.schemas.errors import UsageError
from stepwire.schemas.ids import is_file, is_stderr
from stepwire.schemas.steps import StepState
from stepwire.srun.reading.following import Following
from stepwire.srun.views.colours import painted, wants_colour

_TERMINAL_LABEL = "{node} {task}: "


class Style(Struct, frozen=True, kw_only=True):
    label: bool | None = None
    """None labels on a terminal, where several tasks write."""
    label_format: str | None = None
    timestamps: bool = False
    colour: str = "auto"
    errors_on_stdout: bool = False
    clean: bool = False
    among_jobs: bool = False
    """Other jobs are printed too, so every line has to name its own."""


def has_one_author(following: Following, state: StepState) -> bool:
    tasks = following.selection.ranks or following.selection.tasks
    if state.info.key.job in following.from_files:
        return False  # its lines without a label are in another step
    return not following.several_steps and (state.info.task_count if tasks is None else len(tasks)) == 1


class Labeller:
    def __init__(self, following: Following, style: Style, on_terminal: bool) -> None:
        self._following = following
        self._style = style
        self._automatic = style.label is None and not style.label_format
        unasked = _TERMINAL_LABEL if self._automatic and on_terminal else ""
        standard = SLURM_LABEL if style.label else unasked
        by_rank = following.selection.ranks is not None
        self._labels = Labels(
            style.label_format or standard.replace("{task}", "{rank}" if by_rank else "{task}")
        )
        given = style.label_format or SLURM_LABEL
        self._lacks_step = "{task" in given and "{step" not in given  # each step has a task 0
        self._coloured = [wants_colour(fd, style.colour) for fd in (1, 1 if style.errors_on_stdout else 2)]

    def __call__(self, state: StepState, stream: int, time_ns: int, worker: int | None = None) -> bytes:
        following, label = self._following, b""
        if state.info.key.job in following.from_files:
            return self._of_log_file(state, stream)
        if is_file(stream) or not (self._automatic and has_one_author(following, state)):
            label = self._labels(state, stream, time_ns, worker)
        needs_step = following.several_steps and (self._lacks_step or is_file(stream))
        if label and (self._style.among_jobs or needs_step):
            label = f"{following.step_name(state.info.key)} ".encode() + label
        if self._coloured[is_stderr(stream)]:
            label = painted(label, state.node_of(stream))
        return f"{clock_text(time_ns)} ".encode() + label if self._style.timestamps else label

    def _of_log_file(self, state: StepState, stream: int) -> bytes:
        following, key = self._following, state.info.key
        if self._style.timestamps or "{time" in (self._style.label_format or ""):
            raise UsageError("a log file does not tell when its lines were written: leave the times out")
        label = self._labels(state, stream, 0)
        names_job = following.target.whole_array or self._style.among_jobs
        if label and following.from_files[key.job].is_unlabelled(key):
            name = state.node_of(stream) or (names_job and following.jobs[key.job].display_id)
            label = f"{name}: ".encode() if name else b""
        elif label and (names_job or following.from_files[key.job].several):
            label = f"{following.step_name(key)} ".encode() + label
        return painted(label, state.node_of(stream)) if label and self._coloured[is_stderr(stream)] else label
