"""Completing a job, a step or a file in the shell."""

from contextlib import suppress

import click
from click.shell_completion import CompletionItem

from stepwire.schemas.errors import StepwireError
from stepwire.schemas.text import printable

_NEWEST_JOBS = 200
_SECONDS = 2.0


def _gather(backend: str | None, typed: str, with_names: bool, offers: dict[str, str]) -> None:
    from stepwire.srun.backends.choice import choose_backend

    catalog = choose_backend(backend).stored_catalog()
    numbers = catalog.job_ids()[::-1]
    digits = typed.partition(".")[0].partition("_")[0]
    if digits.isdigit() and "_" not in typed:
        numbers = [number for number in numbers if str(number).startswith(digits)]
    for number in numbers[:_NEWEST_JOBS]:
        with suppress(StepwireError):
            job = catalog.stored_job(number).job
            # Not every shell would quote a name that needs it.
            named = with_names and typed and job.name.replace("-", "_").replace(".", "_").isidentifier()
            for name in (str(job.id), job.display_id, *([job.name] if named else [])):
                offers.setdefault(name, printable(job.name))
                if typed.startswith(f"{name}."):
                    offers |= {f"{name}.{key.step_name}": "" for key in catalog.steps(job.id)}


def _jobs(ctx: click.Context, typed: str, with_names: bool) -> list[CompletionItem]:
    """It asks no scheduler and starts no daemon. A state folder that hangs is given up."""
    from stepwire.daemons.host.deadline import do_on_thread

    offers: dict[str, str] = {}
    backend = ctx.params.get("backend") or ctx.params.get("option_backend")
    do_on_thread(lambda: _gather(backend, typed, with_names, offers), _SECONDS)
    found = offers.copy().items()
    return [CompletionItem(name, help=about) for name, about in found if name.startswith(typed)]


def complete_file(ctx: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    return [CompletionItem(typed, type="file")]


def complete_job(ctx: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    """For Slurm's commands, which take no names."""
    return _jobs(ctx, typed, with_names=False)


def complete_target(ctx: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    """Ids, newest first; after a dot, the job's steps; after a letter, names. Files too, where they do."""
    jobs = [] if "/" in typed else _jobs(ctx, typed, with_names=True)
    takes_files = parameter.metavar is None or "FILE" in parameter.metavar
    return [*(complete_file(ctx, parameter, typed) if takes_files and (typed or not jobs) else []), *jobs]
