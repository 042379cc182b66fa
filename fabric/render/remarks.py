"""The words in which viewers tell of gaps and events."""

from stepwire.fabric.render.labels import stream_name
from stepwire.fabric.subscriber import Gap, Item, Unfinished
from stepwire.schemas.frames import Notice, SourceLost
from stepwire.schemas.ids import is_file, stream_kind
from stepwire.schemas.steps import StepState
from stepwire.schemas.text import printable

_CAUSES = {
    "retention": "removed by retention (STEPWIRE_STEP_QUOTA), or to leave room on the disk",
    "damage": "the journal is damaged",
    "outage": "it could not be stored",
}


def stream_title(state: StepState, stream: int) -> str:
    if is_file(stream):
        return f"file {stream_name(state, stream)}"
    node = state.node_of(stream)
    return f"task {stream_name(state, stream)} {stream_kind(stream)}" + (
        f" on {printable(node)}" if node else ""
    )


def gap_text(state: StepState, gap: Gap) -> str:
    where = f"step {state.info.key}, {stream_title(state, gap.stream)}"
    if gap.size is None:
        return f"{where}: cut after byte {gap.offset}: {printable(gap.detail)}"
    why = printable(gap.detail) or _CAUSES[gap.cause]
    return f"{where}: gap of {gap.size} bytes after byte {gap.offset}: {why}"


def remark_on(state: StepState, item: Item) -> str | None:
    """One printable line for an item that a viewer must not pass over; None for the others."""
    if isinstance(item, Gap):
        return gap_text(state, item)
    if isinstance(item, Notice):
        return None if item.kind == "evidence" else printable(item.text)  # nobody asked for that one
    if isinstance(item, SourceLost):
        node = state.sources[item.source].node or f"#{item.source}"
        return printable(f"error: step {state.info.key} lost node {node}: {item.reason}")
    if isinstance(item, Unfinished):
        return f"error: step {state.info.key} has no end record, and no collector is writing its journal"
    return None
