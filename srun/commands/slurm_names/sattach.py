"""sattach: the recent output of a step, and then the rest as it comes."""

from functools import partial

import click

from stepwire.daemons.store.catalog import Catalog
from stepwire.fabric.journal.tail import find_tail
from stepwire.fabric.render.labels import SLURM_LABEL
from stepwire.fabric.subscriber import Subscriber
from stepwire.schemas.errors import UsageError
from stepwire.schemas.hostlist import compress
from stepwire.schemas.ids import StepKey, is_stderr, task_of
from stepwire.schemas.steps import StepState
from stepwire.schemas.text import printable
from stepwire.srun.commands.click_support import add_examples, backend_option, run_command
from stepwire.srun.console.attachment import Attachment, InputSource
from stepwire.srun.console.screen import Screen, die_of_broken_pipe, raw_terminal
from stepwire.srun.console.session import Session
from stepwire.srun.console.wiring import Shown, has_input
from stepwire.srun.options.values import parse_label_format
from stepwire.srun.reading.targets import resolve
from stepwire.srun.views.completion import complete_target

HISTORY_LINES = 1000
_TASK = click.IntRange(min=0)


def layout_text(state: StepState) -> str:
    placements = state.placements()
    nodes = printable(compress(dict.fromkeys(placement.node for placement in placements)))
    lines = ["Job step layout:", f"\t{state.info.task_count} tasks, {len(placements)} nodes ({nodes})", ""]
    for index, each in enumerate(placements):
        tasks = "".join(f"{task} " for task in each.tasks)
        lines.append(f"\tNode {index} ({printable(each.node)}), {len(each.tasks)} task(s): {tasks}")
    return "\n".join(lines)


def _recent(
    catalog: Catalog, key: StepKey, shown: tuple[Shown, Shown], session: Session, quiet: bool
) -> Subscriber:
    reader = catalog.reader(key)
    tail = find_tail(
        reader, HISTORY_LINES, wanted=lambda _, stream: shown[is_stderr(stream)].covers(task_of(stream))
    )
    if tail.partial and not quiet:
        session.say(
            f"starting at the last {HISTORY_LINES} lines of each task: `stepwire logs {key}` has them all"
        )
    return Subscriber(reader, tail)


@click.command("sattach")
@click.argument("step", metavar="JOB[.STEP]", shell_complete=complete_target)
@click.option("-l", "--label", is_flag=True, help="Put the task number before each line.")
@click.option("--label-format", help="A label made of {task}, {node} and {time}.")
@click.option("--layout", is_flag=True, help="Print which tasks run on which node, and exit.")
@click.option("--output-filter", type=_TASK, help="Show the stdout of this task only.")
@click.option("--error-filter", type=_TASK, help="Show the stderr of this task only.")
@click.option("--input-filter", type=_TASK, hidden=True)
@click.option("--pty", is_flag=True, help="Pass every key to task 0 of `srun --pty`. Not on Slurm.")
@click.option("-Q", "--quiet", is_flag=True, help="Leave out informational messages.")
@backend_option
def command(
    step: str,
    label: bool,
    label_format: str | None,
    layout: bool,
    output_filter: int | None,
    error_filter: int | None,
    input_filter: int | None,
    pty: bool,
    quiet: bool,
    backend: str | None,
) -> int:
    """Attach to a step: its last 1,000 lines per task, then its live output. Input goes to the tasks.

    On Slurm, the step must be one of `stepwire srun` or `stepwire sbatch`, and its tasks take input only
    until that of their srun has ended.
    """
    if input_filter is not None:
        raise UsageError("--input-filter is not supported: start the step with `srun -i TASK`")
    target = resolve(step, backend)
    target.require_one_job()
    catalog, key = target.catalog, target.single_step()
    state = catalog.state(key)
    if layout:
        print(layout_text(state))
        return 0
    for task in (output_filter, error_filter):
        if task is not None and task >= state.info.task_count:
            raise UsageError(f"step {key} has no task {task}: its tasks are 0-{state.info.task_count - 1}")
    stdout, stderr = (
        Shown() if task is None else Shown("one", task) for task in (output_filter, error_filter)
    )
    text = parse_label_format(label_format) if label_format else SLURM_LABEL if label else ""
    screen = Screen(die_of_broken_pipe)
    session = Session("sattach", screen, stdout, stderr, text)
    subscriber = _recent(catalog, key, (stdout, stderr), session, quiet)
    attachment = None
    if not state.outcome and has_input():
        source = InputSource(0, ends_input=False)
        connect = partial(target.backend.client, key)
        attachment = Attachment(connect, key, len(state.sources), pinning=False, input=source)
    with (
        raw_terminal(pty) as raw,
        catalog.watch_step(key, follow=True, start=lambda reader: subscriber) as watch,
    ):
        screen.line_end = b"\r\n" if raw else b"\n"
        session.run(watch)
    if attachment:
        attachment.close()
    return session.exit_code()


def main(argv: list[str]) -> int:
    return run_command(add_examples(command, "sattach"), argv, "sattach")
