"""srun, alone or inside an allocation, on any back end."""

import os

from stepwire.srun.api.arguments import give_notices
from stepwire.srun.backends.choice import choose_backend
from stepwire.srun.commands.slurm_names.srun_summary import summarize
from stepwire.srun.options.invocation import answer_help, say
from stepwire.srun.options.parse import backend_flag, parse_command_line


def main(argv: list[str]) -> int:
    backend = choose_backend(backend_flag("srun", argv))
    options = parse_command_line("srun", argv, os.environ, foreign=backend.passes_unknown_options)
    if answer_help(options, backend.name):
        return 0
    give_notices(options, backend.name, lambda text: say("srun", text))
    if not options.detach:
        return backend.run(options, summarize)
    key = backend.run_detached(options)
    print(key, flush=True)
    if not options.quiet:
        say("srun", f"step {key} runs detached: `stepwire sattach {key}`")
    return 0
