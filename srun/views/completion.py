"""Completing a job or a step in the shell."""

import click
from click.shell_completion import CompletionItem

from stepwire.schemas.errors import StepwireError
from stepwire.schemas.text import printable
from stepwire.srun.backends.choice import choose_backend

_NEWEST_JOBS = 200


def complete_target(ctx: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    """Ids, newest first; after a dot, the job's steps; after a letter, names. It starts no daemon."""
    offers: dict[str, str] = {}
    try:
        catalog = choose_backend(ctx.params.get("backend")).catalog()
        for number in reversed(catalog.job_ids()[-_NEWEST_JOBS:]):
            job = catalog.job(number)
            about = printable(f"{job.name} ({job.state})")
            # Bash would not quote a name that needs it.
            plain_name = typed and job.name.replace("-", "_").replace(".", "_").isidentifier()
            for name in (str(job.id), job.display_id, *([job.name] if plain_name else [])):
                offers.setdefault(name, about)
                if typed.startswith(f"{name}."):
                    offers |= {f"{name}.{key.step_name}": about for key in catalog.steps(job.id)}
    except (StepwireError, OSError):
        pass  # a prompt is no place for an error
    return [CompletionItem(name, help=about) for name, about in offers.items() if name.startswith(typed)]
