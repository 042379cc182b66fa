"""stepwire status"""

import json
import time
from typing import Any

import click
import msgspec

from stepwire.schemas.hostlist import compress
from stepwire.schemas.messages import FabricStatus
from stepwire.schemas.status import StepStatus
from stepwire.schemas.text import age_text, printable, size_text
from stepwire.srun.backends.choice import choose_backend
from stepwire.srun.commands.click_support import backend_option


def _step_json(step: StepStatus) -> dict[str, Any]:
    fields = msgspec.to_builtins(step)
    del fields["key"]
    return {"id": str(step.key), "attempt": step.key.attempt, **fields}


def _as_json(backend: str, root: str, status: FabricStatus | None) -> dict[str, Any]:
    known = status or FabricStatus([], [], [], 0, 0, [])
    fields = msgspec.to_builtins(msgspec.structs.asdict(known))
    fields["steps"] = [_step_json(step) for step in known.steps]
    return {"backend": backend, "home": root, "running": status is not None, **fields}


def _show(status: FabricStatus) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    for up in (True, False):
        if nodes := [node for node in status.nodes if node.up == up]:
            cpus = (
                f"{sum(node.used_cpus for node in nodes)} of {sum(node.cpus for node in nodes)} CPUs in use"
            )
            names = printable(compress(node.name for node in nodes))
            console.print(
                f"Nodes {'up' if up else 'down'}: {names}" + (f" ({cpus})" if up else ""),
                style=None if up else "red",
            )
    if status.endpoints:
        console.print(f"Listening: {' '.join(status.endpoints)}")
    console.print(f"Journals: {size_text(status.journal_bytes)}; dropped messages: {status.dropped_messages}")
    if not status.steps:
        console.print("No step is running.")
        return
    table = Table(
        "Step", "Name", "Nodes", "Tasks", "Time", "Viewers", "Journal", "Unread", box=None, pad_edge=False
    )
    for step in status.steps:
        cells = [
            str(step.key),
            printable(step.name),
            printable(compress(step.nodes)),
            str(step.task_count),
            age_text(time.time() - step.started_ns / 1e9),
            str(step.viewers),
            size_text(step.journal_bytes),
            f"{size_text(step.unread_bytes)} ({step.unread_bytes / max(1, step.quota_bytes):.0%})",
        ]
        table.add_row(*map(Text, cells))
    console.print(table, soft_wrap=False)
    for step in status.steps:
        if step.detached:
            console.print(f"Step {step.key} is detached: stepwire sattach {step.key}", style="yellow")
        if step.stalled:
            console.print(f"Step {step.key} is held up by unread output or a full disk.", style="red")


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@backend_option
def status(as_json: bool, backend: str | None) -> None:
    """Show the back end in use, its state folder, and the steps that run, with their viewers.

    On the local back end it also shows the nodes. It starts no fabric.
    """
    chosen = choose_backend(backend)
    root, found = chosen.home().root, chosen.status()
    if as_json:
        click.echo(json.dumps(_as_json(chosen.name, root, found)))
        return
    click.echo(f"Back end: {chosen.name}, with its state in {printable(root)}")
    if found:
        _show(found)
    else:
        click.echo("No fabric is running. `stepwire up`, or the first `stepwire srun`, starts one.")
