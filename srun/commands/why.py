"""stepwire why"""

import json
import shutil

import click
import msgspec

from stepwire.schemas.text import clip
from stepwire.srun.commands.click_support import backend_option
from stepwire.srun.comparison.compare import mention_changes
from stepwire.srun.diagnosis.diagnose import diagnose
from stepwire.srun.diagnosis.render.screen import as_data, screen
from stepwire.srun.reading.piped import piped_log
from stepwire.srun.reading.targets import resolve
from stepwire.srun.story.attempts import story_lines, story_of
from stepwire.srun.views.completion import complete_target

_SMALLEST_SCREEN = (80, 24)
_STORY_LINES = 5
_WITHOUT_A_TERMINAL = (200, 40)


@click.command()
@click.argument("target", metavar="[JOB[.STEP] | FILE...]", nargs=-1, shell_complete=complete_target)
@click.option("--stacks/--no-stacks", default=None, help="Look at the stacks of running tasks. Default: yes.")
@click.option("--json", "as_json", is_flag=True, help="Every group and every frame, for programs.")
@click.option("--attempt", type=click.IntRange(min=0), help="Of a requeued job; 0 is the first.")
@backend_option
def why(
    target: tuple[str, ...], stacks: bool | None, as_json: bool, attempt: int | None, backend: str | None
) -> None:
    """Say which rank is to blame for a failure or a hang, and why.

    After the verdict come the tasks, those that behave alike as one. Default: a pipe, or the latest job.
    """
    found = resolve(target or piped_log(), backend, attempt=attempt)
    job, diagnosis = diagnose(found, stacks=stacks)
    mention_changes(diagnosis, found, job, named=True)
    story = story_of(found)
    if as_json:
        click.echo(json.dumps(as_data(job, diagnosis) | {"story": msgspec.to_builtins(story)}))
    else:
        columns, rows = map(max, shutil.get_terminal_size(_WITHOUT_A_TERMINAL), _SMALLEST_SCREEN)
        told = [clip(line, columns * 2) for line in story_lines(story, _STORY_LINES)]
        click.echo("\n".join([*screen(job, diagnosis, rows - 2 - len(told), columns), *told]))
