"""stepwire doctor"""

import json

import click
import msgspec

from stepwire.schemas.text import printable
from stepwire.srun.backends.base import Check
from stepwire.srun.backends.choice import choose_backend
from stepwire.srun.commands.click_support import backend_option
from stepwire.srun.doctor import checks
from stepwire.srun.doctor.trial import NEED_A_JOB, Trial


@click.command()
@click.argument("options", metavar="[-- SBATCH_OPTION...]", nargs=-1)
@click.option("--no-job", is_flag=True, help="Submit nothing, and check only what this host can tell.")
@click.option(
    "--timeout",
    type=click.IntRange(min=1),
    default=300,
    metavar="SECONDS",
    help="For the queue. Default: 300.",
)
@click.option("--json", "as_json", is_flag=True, help="For programs.")
@backend_option
def doctor(options: tuple[str, ...], no_job: bool, timeout: int, as_json: bool, backend: str | None) -> int:
    """Run one short job, and say what works here and what to do about the rest.

    The job takes one CPU on each of up to two nodes. Exits with 1 if a check has failed.
    """
    chosen = choose_backend(backend)
    found, home = chosen.checks(), chosen.home(create=True)
    found.insert(1, checks.check_home(home))
    trial = Trial(chosen, home)
    if no_job or any(each.status == "failed" for each in found):
        reason = "this needs a job" if no_job else "no job was submitted"
        found += [*(Check(name, "skipped", reason) for name in NEED_A_JOB), checks.check_stack_tools()]
    else:
        found += trial.run(options, timeout, lambda text: click.echo(f"stepwire: {text}", err=True))
    passed = all(each.status != "failed" for each in found)
    if as_json:
        data = {"ok": passed, "backend": chosen.name, "job": trial.job, "checks": msgspec.to_builtins(found)}
        click.echo(json.dumps(data))
    else:
        for each in found:
            click.echo(f"{each.status:<8}{each.name:<14}{printable(each.text)}")
            if each.advice:
                click.echo(f"{'':<22}{each.advice}")
    return int(not passed)
