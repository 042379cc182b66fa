"""srun: one code path, alone or inside an allocation, on either back end."""

import os
from collections.abc import Callable

from stepwire.schemas.errors import StepwireError
from stepwire.schemas.ids import BATCH, StepKey
from stepwire.schemas.messages import AwaitFiles, Done
from stepwire.srun.backends.base import Backend
from stepwire.srun.backends.choice import choose_backend, placement_notice
from stepwire.srun.backends.local.owner import Interrupted, Owner
from stepwire.srun.console.wiring import Plan, plan_streams
from stepwire.srun.options import Options, backend_flag, parse_command_line
from stepwire.srun.options.invocation import answer_help, current_directory, say


def main(argv: list[str], pause: Callable[[], None] = lambda: None, caller: int | None = None) -> int:
    """`pause` is called between writes, and may hold us up. `caller` is a process that we stand in for."""
    backend = choose_backend(backend_flag("srun", argv))
    if backend.name == "slurm":
        from stepwire.srun.backends.slurm.srun import main as on_slurm

        return on_slurm(argv)
    options = parse_command_line("srun", argv, os.environ)
    if answer_help(options):
        return 0
    if options.notice:
        say("srun", options.notice)
    if not options.quiet and (notice := placement_notice(backend.name, options.backend)):
        say("srun", notice)
    cwd = current_directory()
    plan = plan_streams(options, os.environ, cwd, attached=not options.detach)
    if options.detach:
        key = backend.launch(options, plan.wiring, os.environ, cwd, lambda reason: None)
        return announce_detached(key, options)
    owner = Owner(backend, plan, options.quiet, pause, caller)
    try:
        await_script_output(backend, plan)
        code = owner.follow(backend.launch(options, plan.wiring, os.environ, cwd, owner.waiting))
    except Interrupted as interrupted:
        return interrupted.exit_code
    summarize(backend, owner, options)
    return code


def announce_detached(key: StepKey, options: Options) -> int:
    print(key, flush=True)
    if not options.quiet:
        say("srun", f"step {key} runs detached: `stepwire sattach {key}`")
    return 0


def await_script_output(backend: Backend, plan: Plan) -> None:
    """What the batch script printed before this srun must reach the job's file first."""
    job, attempt = os.environ.get("SLURM_JOB_ID", ""), os.environ.get("SLURM_RESTART_COUNT", "0")
    if plan.joins_job_output and job.isdecimal() and attempt.isdecimal():
        script = StepKey(int(job), BATCH, int(attempt))
        try:
            with backend.client(script) as client:
                client.call(AwaitFiles(script), Done)
        except StepwireError:
            pass  # the job fails for that by itself


def summarize(backend: Backend, owner: Owner, options: Options) -> None:
    state = owner.session.state
    if state and state.info.task_count > 1 and not options.quiet and owner.session.failures:
        from stepwire.srun.diagnosis.summary import failure_summary

        for line in failure_summary(backend.catalog(), state.info.key):
            owner.screen.say(line)
