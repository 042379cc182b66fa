"""What a job is given so that its script starts under our parent. Once it is queued, that is stored data.

Slurm gets a bash script unchanged, and bash starts us through BASH_ENV. No other interpreter offers that,
so such a script is sent inside one of ours, unless it asks Slurm about itself and would notice.
"""

import os
import re
import shlex
import time
from collections.abc import Mapping

from stepwire.daemons.host.home import slurm_root
from stepwire.daemons.host.settings import read_settings
from stepwire.daemons.local.environment import encoded
from stepwire.daemons.node.python_hook import unhook_pythons
from stepwire.daemons.slurm.batch import job_commands
from stepwire.daemons.slurm.batch.job_commands import KEEP_COMMANDS
from stepwire.daemons.slurm.batch.parent import HOOK, SCRIPT_MARK, TASK_MARK, TASK_VARIABLE, BatchTask
from stepwire.daemons.slurm.link import bootstrap, is_distant, node_python, to_text
from stepwire.fabric.net.sockets import new_token
from stepwire.srun.backends.slurm.run.command import real_flag, restore_rays_forwarding
from stepwire.srun.options.guard import guard_of
from stepwire.srun.options.inheritance import OPTIONS_VARIABLE, option_variables
from stepwire.srun.options.parsed import Options
from stepwire.srun.options.script import directives, header_of, wrap_script
from stepwire.srun.options.specs import forwarding, forwarding_variables
from stepwire.srun.site import is_spur, without_own_job

_MODULE = "stepwire.daemons.slurm.batch"
_BASH = re.compile(
    rb"#! *(?:\S*/env +(?:-S +)?)?\S*\bbash((?: +(?:-[efluxE]+|--login|-e?o +\w+|-euo +\w+))*) *\n"
)
_LOGIN = re.compile(rb" -[a-zE]*l| --login")
_STARTER = """\
[ -z "$SLURM_STEPWIRE_FAILED" ] && {answers} && {python} -E -S -c '' 2>/dev/null &&
    exec {python} -E -c {code} "$0" "$@"
echo "stepwire: warning: Stepwire cannot be started on this node: output takes Slurm's own path" >&2
script=$(mktemp) && sed '1,/^#STEPWIRE: the submitted script follows$/d' "$0" >"$script" &&
    chmod +x "$script" && exec "$script" "$@"
exit 1
"""
# Bash expands BASH_ENV. The user's own is still read if the package is gone when the job starts.
_HOOK_OR_USERS = '$({{ set +x; }} 2>/dev/null; [ -r {hook} ] && echo {hook} || echo "$STEPWIRE_BASH_ENV")'
_SERVER_ANSWERS = (
    "{{ PATH=/usr/bin:/bin timeout --foreground -s KILL 10 stat -f {hook}; [ $? != 137 ]; }} >/dev/null 2>&1"
)
# While the file server hangs, bash gets a file that only takes us out of the job's environment.
_HOOK_IF_SERVED = (
    '$({{ set +x; }} 2>/dev/null; if {answers}; then echo "{otherwise}"; '
    "else f=$(/bin/mktemp -p /tmp) && echo {without} >$f && echo $f; fi)"
)
_WITHOUT_US = (
    '/bin/rm "$BASH_SOURCE"; unset BASH_ENV SLURM_STEPWIRE_BATCH SLURM_STEPWIRE_BOOT SLURM_STEPWIRE_PYTHON; '
    'echo "stepwire: warning: its file server does not answer: this job is in no journal" >&2; '
    '[ -z "${STEPWIRE_BASH_ENV-}" ] || { export BASH_ENV=$STEPWIRE_BASH_ENV; . "$BASH_ENV"; }'
)
# If our packages cannot be loaded on the node, the shell that started us goes on as if Python had failed.
_BACK_TO_HOOK = (
    "import os; os.environ['SLURM_STEPWIRE_PYTHON'] = 'false'; os.execv(sys.argv[2], sys.argv[3:])"
)
_BACK_TO_STARTER = (
    "import os; os.environ['SLURM_STEPWIRE_FAILED'] = '1'; os.execl('/bin/sh', 'sh', *sys.argv[1:])"
)


def _wrapped(script: bytes, settings: bytes) -> bytes:
    code = bootstrap(_MODULE, otherwise=_BACK_TO_STARTER)
    answers = _SERVER_ANSWERS.format(hook=shlex.quote(HOOK)) if is_distant() else ":"
    starter = _STARTER.format(answers=answers, python=shlex.quote(node_python()), code=shlex.quote(code))
    header = header_of(script).partition(b"\n")[2].rstrip(b"\n")
    return b"#!/bin/sh\n" + header + b"\n" + os.fsencode(starter) + settings + SCRIPT_MARK + script


def is_given(name: str, options: Options, script: bytes | None) -> bool:
    in_script = script is not None and any(
        option and option.names[0] == name for option, _ in directives(script, True)
    )
    return in_script or real_flag(options, name) is not None


def _users_environment(environ: Mapping[str, str]) -> dict[bytes, bytes]:
    """Without what the job that submits has got from us."""
    environment = encoded(without_own_job(environ))
    unhook_pythons(environment)
    job_commands.take_off_path(environment)
    restore_rays_forwarding(environment)
    parents = (b"STEPWIRE_JOB_", b"STEPWIRE_COMMANDS", b"STEPWIRE_BASH_ENV")
    kept = {name: text for name, text in environment.items() if not name.startswith(parents)}
    return kept | encoded({name: environ[name] for name in environ.keys() & {OPTIONS_VARIABLE}})


class Submission:
    def __init__(
        self, options: Options, script: bytes | None, environ: Mapping[str, str], cwd: bytes
    ) -> None:
        self.token, self.time_ns = new_token(), time.time_ns()
        self.environment = _users_environment(environ)
        # A site's default may forbid what was asked for. The user's own --no-requeue stands.
        requeues = options.requeue and "requeue" in (options.on_failure, options.on_hang)
        self.flags = ["--requeue"] if requeues and not is_spur(environ) else []
        self.script = script
        self.is_wrapped = False
        self._options = options
        self._forwarding = forwarding(options, cwd)
        self._variables = {
            name: text for name, text in self.environment.items() if name.startswith(b"STEPWIRE_")
        }
        self._variables |= dict(options.set_env) | forwarding_variables(self._forwarding)
        self._variables |= option_variables(options)
        if self._variables.keys() & {b"STEPWIRE_BACKEND", b"STEPWIRE_KEY"}:  # which choose for srun as well
            self._variables[b"STEPWIRE_BACKEND"] = b"slurm"
        self._exported = [word.upper() for word in (options.export or b"ALL").split(b",")]
        self._environ = environ
        self._on_spur = is_spur(environ)
        if self._on_spur and options.export not in (None, b"ALL"):
            self._exported = [b"NONE"]  # to Spur, all else is a list of names

    def can_hook(self) -> bool:
        if re.search(r'[,$`"\\]', HOOK):
            return False
        if self._on_spur:  # which gives every script to bash
            return True
        script = self.script or b""
        shebang = _BASH.match(script)
        if shebang is None or b"NIL" in self._exported:
            return False
        # Where a profile sets BASH_ENV, as Lmod's does, a login shell never reads ours.
        overridden = _LOGIN.search(shebang[1]) and self._environ.get("BASH_ENV")
        named = any(word.startswith(b"BASH_ENV") for word in self._exported)
        return not (overridden or named or is_given("export-file", self._options, script))

    def hook(self) -> None:
        code = bootstrap(_MODULE, otherwise=_BACK_TO_HOOK)
        told = {"BASH_ENV": HOOK, "SLURM_STEPWIRE_PYTHON": node_python(), "SLURM_STEPWIRE_BOOT": code}
        self._variables[b"SLURM_STEPWIRE_NEXT"] = os.fsencode(KEEP_COMMANDS)
        export = os.fsdecode(self._options.export or b"ALL")
        if "BASH_ENV" in self._environ and (b"ALL" in self._exported or "BASH_ENV" in export.split(",")):
            told["STEPWIRE_BASH_ENV"] = self._environ["BASH_ENV"]
            told["BASH_ENV"] = _HOOK_OR_USERS.format(hook=shlex.quote(HOOK))
        if is_distant():
            answers, without = _SERVER_ANSWERS.format(hook=shlex.quote(HOOK)), shlex.quote(_WITHOUT_US)
            told["BASH_ENV"] = _HOOK_IF_SERVED.format(
                answers=answers, otherwise=told["BASH_ENV"], without=without
            )
        if b"ALL" not in self._exported and self._on_spur:  # which does not pass SLURM_* on by itself
            self.flags.append(f"--export={','.join([export, *told, TASK_VARIABLE])}")
        elif b"ALL" not in self._exported:
            names = [] if b"NONE" in self._exported else [export]
            self.flags.append(f"--export={','.join([*names, 'BASH_ENV'])}")
            self._variables[b"SLURM_EXPORT_ENV"] = os.fsencode(export)
        self.environment |= encoded(told)
        if self.script is None:
            self.script = wrap_script(self._options.wrap or b"")
        self._add_task()

    def wrap(self) -> None:
        self._variables[b"SLURM_STEPWIRE_NEXT"] = os.fsencode(KEEP_COMMANDS)
        by_file = is_given("export-file", self._options, self.script)  # then no variable of ours arrives
        self._exported = [b"NONE"] if by_file else self._exported
        self._add_task()
        settings = TASK_MARK + self.environment[TASK_VARIABLE.encode()] + b"\n" if by_file else b""
        self.is_wrapped = True
        self.script = _wrapped(self.script or wrap_script(self._options.wrap or b""), settings)

    def leave_unchanged(self) -> None:
        """Each srun of the script then starts a collector, and the script's own lines are not kept."""
        self.environment |= self._variables
        job_commands.put_on_path(self.environment, "", os.fsencode(slurm_root()))

    def _add_task(self) -> None:
        if b"ALL" in self._exported:  # one variable holds too little for all that --set-env can give
            self.environment |= {
                name: self._variables.pop(name) for name, _ in dict(self._options.set_env).items()
            }
        task = BatchTask(
            home=os.fsencode(slurm_root()),
            settings=read_settings(self._environ),
            forwarding=self._forwarding,
            variables=self._variables,
            token=self.token,
            warn_silent_seconds=self._options.warn_silent,
            guard=guard_of(self._options),
            submitted_ns=self.time_ns,
            options=self._options.given,
            time_limit_seconds=self._options.time,
        )
        self.environment[TASK_VARIABLE.encode()] = to_text(task).encode()
