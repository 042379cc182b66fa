"""stepwire logs"""

import click

from stepwire.fabric.journal.reader import JournalReader
from stepwire.fabric.journal.tail import find_tail
from stepwire.fabric.net.watch import LinkChange
from stepwire.fabric.render.labels import SLURM_LABEL, Labels
from stepwire.fabric.render.lines import Sink
from stepwire.fabric.render.printer import Printer
from stepwire.fabric.subscriber import Subscriber
from stepwire.schemas.ids import is_file, is_stderr, task_of
from stepwire.schemas.ranks import parse_ranks
from stepwire.schemas.steps import StepState
from stepwire.srun.api.targets import resolve
from stepwire.srun.commands.running import backend_option
from stepwire.srun.console.screen import Screen, die_of_broken_pipe


@click.command()
@click.argument("target", metavar="[JOB[.STEP]]", required=False)
@click.option("-f", "--follow", is_flag=True)
@click.option("-l", "--label", is_flag=True)
@click.option("--task")
@click.option("--tail", type=click.IntRange(min=0))
@click.option("--attempt", type=click.IntRange(min=0))
@backend_option
def logs(target, follow, label, task, tail, attempt, backend):
    """Print the output of a step or a job, during or after it."""
    found = resolve(target, backend, attempt=attempt)
    tasks = set(parse_ranks(task)) if task else None
    screen = Screen(die_of_broken_pipe)

    def wanted(state: StepState, stream: int) -> bool:
        return tasks is None or task_of(stream) in tasks

    def route(state: StepState, stream: int) -> Sink | None:
        if not wanted(state, stream):
            return None
        return screen.stderr if is_stderr(stream) else screen.stdout

    def start(reader: JournalReader) -> Subscriber:
        return Subscriber(reader, 0 if tail is None else find_tail(reader, tail, wanted=wanted))

    printer = Printer(
        route,
        Labels(SLURM_LABEL if label else ""),
        lambda state, item, text: screen.say(f"stepwire: {text}"),
        lone=lambda state, stream: (
            found.step is not None and not is_file(stream) and len(tasks or range(state.info.task_count)) == 1
        ),
        live=follow,
    )
    if found.step is None:
        watch = found.catalog.watch_job(
            found.job.id,
            follow=follow,
            start=start,
            wanted=lambda key: key.attempt >= found.attempt if attempt is None else key.attempt == attempt,
        )
    else:
        watch = found.catalog.watch_step(found.single_step(), follow=follow, start=start)
    with watch:
        for event in watch:
            if isinstance(event, LinkChange):
                screen.say(f"stepwire: {event.text}")
            else:
                printer.show(event)
    screen.close()
