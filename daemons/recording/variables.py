"""The variables that say something about a run: not those of the session, of Slurm's counting, or ours."""

import re
from collections.abc import Mapping
from itertools import islice

from stepwire.daemons.host.secrets import is_a_setting
from stepwire.daemons.node.python_hook import unhook_pythons
from stepwire.daemons.recording.concealing import Concealer, readable
from stepwire.schemas.runs import mark_of

_ALWAYS_DIFFERENT = re.compile(
    rb"""
    # shells, terminals, logins and editors
    _|SHLVL|(OLD)?PWD|PS[0-4]|PROMPT\w*|HIST\w+|COLUMNS|LINES|(COLOR)?TERM\w*|COLORFGBG|LS_?COLORS|LESS\w*
    |TMUX\w*|STY|WINDOW\w*|DISPLAY|WAYLAND_\w+|XAUTHORITY|GPG_\w+|KRB5CCNAME|MAIL|MOTD_SHOWN|SECURITYSESSIONID
    |(SSH|MOSH|XDG_SESSION|DBUS|VSCODE|CURSOR|ITERM|KITTY|WEZTERM|KONSOLE|GNOME|VTE|ZELLIJ|STARSHIP|ATUIN)_\w+
    |(WT|JPY|DIRENV|SYSTEMD|P9K|_P9K|LC_TERMINAL|ALACRITTY|GHOSTTY)\w*|XDG_(RUNTIME_DIR|VTNR|SEAT)|GIT_ASKPASS
    |BROWSER|INVOCATION_ID|JOURNAL_STREAM|SESSION_MANAGER|REMOTEHOST|HOST(NAME)?|ENVIRONMENT|BASH_FUNC_.*
    # what launchers give to each job or process
    |(SLURM|SLURMD|SPUR|PMIX?|TORCHELASTIC|OMPI_COMM_WORLD|HYDRA)_\w+|SRUN_DEBUG|(LOCAL_|GROUP_|ROLE_|NODE_)?RANK
    |MASTER_ADDR|(\w+_)?(PORT|PID|SOCK|SOCKET)|(TMP|TEMP)(DIR)?|GPU_DEVICE_ORDINAL|WANDB_SERVICE
    # the bookkeeping of modules and of conda
    |_ModuleTable\w+|__LMOD\w+|_LMFILES_\w*|__MODULES_\w+|\w+_modshare|CONDA_(SHLVL|PREFIX_\d+|PROMPT_MODIFIER)
    |STEPWIRE_\w+|BASH_ENV
    """,
    re.VERBOSE,
)
_OF_THE_REQUEST = re.compile(
    rb"SLURM_(CLUSTER_NAME|JOB_(PARTITION|ACCOUNT|QOS|RESERVATION|NUM_NODES)|NTASKS|CPUS_PER_TASK|MPI_TYPE"
    rb"|MEM_PER_\w+|GPUS(_PER_\w+|_ON_NODE)?|ARRAY_TASK_ID)"
)
_DEVICES = re.compile(rb"(CUDA|ROCR|HIP|NVIDIA)_VISIBLE_DEVICES|ZE_AFFINITY_MASK")
_MAY_BE_SECRET = re.compile(rb"(?i)secret|passw|credential|(?:^|_)(?:api_?keys?|token|dsn|salt)(?:_|$)|^key_")
_OUR_COMMANDS = re.compile(
    rb".*/(daemons/slurm/commands|share/stepwire/[0-9a-f]{16}|bin/[0-9a-f]{8})|/proc/[0-9]+/.*"
)
_MOST_VARIABLES = 1000
_VALUE_BYTES = 16384


def telling_variables(environment: Mapping[bytes, bytes], conceal: Concealer) -> dict[str, str]:
    """`environment` has been through `with_marks`."""
    given = dict(environment)
    unhook_pythons(given)
    for name in given.keys() & {b"PATH", b"PYTHONPATH"}:
        entries = given[name].split(b":")
        ours = (_OUR_COMMANDS.fullmatch(each) or each.endswith(b"/worker_site") for each in entries)
        given[name] = b":".join(each for each, is_ours in zip(entries, ours, strict=True) if not is_ours)
    names = (
        name
        for name in sorted(given)
        if _OF_THE_REQUEST.fullmatch(name) or not _ALWAYS_DIFFERENT.fullmatch(name)
    )
    return {readable(name): _value(name, given[name], conceal) for name in islice(names, _MOST_VARIABLES)}


def _value(name: bytes, value: bytes, conceal: Concealer) -> str:
    if _DEVICES.fullmatch(name) and re.fullmatch(rb"(?:[0-9]+|(?:GPU|MIG)-[\w/-]+)(?:,[\w/-]+)*", value):
        return f"({value.count(b',') + 1} of the node's devices)"  # which of them is the scheduler's choice
    if _MAY_BE_SECRET.search(name) and len(value) > 4 and not (is_a_setting(value) or value.isdigit()):
        return mark_of(value)
    return conceal(value, _VALUE_BYTES)
