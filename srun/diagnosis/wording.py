"""Short descriptions of groups of tasks."""

from stepwire.schemas.hostlist import compress
from stepwire.schemas.ranks import format_ranks
from stepwire.schemas.text import age_text, printable
from stepwire.srun.diagnosis.groups import Group

_LIST_CHARACTERS = 32
_NOTABLE_SILENCE_SECONDS = 2
_ACTIVITIES = {
    "disk": "waiting on disk",
    "back-pressure": "blocked by back-pressure",
    "gone": "exiting",
    "": "running",
}


def clip(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def who(group: Group) -> str:
    """Such as `task 7 on n2`, or `63 tasks (0-6,8-63) on n[1-4]`."""
    count = len(group.tasks)
    ranks = clip(format_ranks(group.tasks), _LIST_CHARACTERS)
    tasks = f"task {ranks}" if count == 1 else f"{count} tasks ({ranks})"
    nodes = printable(compress(group.nodes))
    if len(nodes) > _LIST_CHARACTERS and len(group.nodes) > 1:
        nodes = f"{len(group.nodes)} nodes"
    return f"{tasks} on {nodes}" if nodes else tasks


def condition(group: Group) -> str:
    """Such as `sleeping, silent for 4m10s`, or `exit code 1`."""
    silence = age_text(group.silent_seconds)
    if group.state == "running":
        return f"{_ACTIVITIES.get(group.activity) or printable(group.activity)}, silent for {silence}"
    if group.exit is None:
        return "not started yet" if group.state == "starting" else "lost, with no exit status"
    if not group.exit.failed:
        return "completed"
    text = (
        f"signal {group.exit.signal} ({group.exit})" if group.exit.signal else f"exit code {group.exit.code}"
    )
    return f"{text} after {silence} of silence" if group.silent_seconds >= _NOTABLE_SILENCE_SECONDS else text


def headline(group: Group, first_node: str) -> str:
    """`first_node` is the node of the group's example."""
    text = f"{who(group)}: {condition(group)}"
    if not group.failed_first:
        return text
    if len(group.tasks) == 1:
        return f"{text}, failed first"
    return f"{text}; task {group.example} on {printable(first_node)} failed first"


def foremost(groups: list[Group], count: int) -> list[Group]:
    """The groups to show when there is room for `count`: the first failure and the largest are among them."""
    largest = max(groups, key=lambda group: len(group.tasks), default=None)
    order = sorted(
        range(len(groups)),
        key=lambda index: (
            not (
                index == 0
                or groups[index].failed_first
                or (groups[index] is largest and len(largest.tasks) > 1)
            )
        ),
    )
    return [groups[index] for index in sorted(order[:count])]
