"""stepwire completion

click finds the offers. Its own scripts cannot mix jobs with files, and wait for ever on a file server.
"""

import os

import click
from click.shell_completion import (
    BashComplete,
    CompletionItem,
    FishComplete,
    ZshComplete,
    add_completion_class,
    shell_complete,
)

_VARIABLE = "_STEPWIRE_COMPLETE"
_ASK = "timeout -s KILL 8 env %(complete_var)s"


@add_completion_class
class _Bash(BashComplete):
    source_template = f"""\
%(complete_func)s() {{
    local kind value typed=$2
    COMPREPLY=()
    while IFS=, read -r kind value; do
        if [[ $kind == plain ]]; then
            COMPREPLY+=("$value")
        elif [[ $kind == file ]]; then
            compopt -o filenames -o default
            while IFS= read -r value; do COMPREPLY+=("$value"); done < <(compgen -f -- "$typed")
        fi
    done < <(exec 2>/dev/null; IFS=$'\\n'; {_ASK}=bash_complete \\
        COMP_WORDS="${{COMP_WORDS[*]}}" COMP_CWORD="$COMP_CWORD" "${{1/#\\~/$HOME}}" </dev/null)
}}
complete -o nosort -F %(complete_func)s %(prog_name)s 2>/dev/null ||
    complete -F %(complete_func)s %(prog_name)s
"""

    def source(self) -> str:
        return self.source_template % self.source_vars()  # which also serves a bash before 4.4

    def get_completion_args(self) -> tuple[list[str], str]:
        """Bash makes three words of --name=value."""
        words, typed = super().get_completion_args()
        return [word for word in words if word != "="], "" if typed == "=" else typed


@add_completion_class
class _Zsh(ZshComplete):
    source_template = f"""\
%(complete_func)s() {{
    local kind value about files
    local -a offers response
    response=("${{(@f)$({_ASK}=zsh_complete \\
        COMP_WORDS="${{words[*]}}" COMP_CWORD=$((CURRENT - 1)) %(prog_name)s </dev/null 2>/dev/null)}}")
    [[ $PREFIX == --*=* ]] && compset -P 1 '*='
    for kind value about in "${{response[@]}}"; do
        [[ $kind == file ]] && files=1
        [[ $kind == plain ]] && offers+=("$value${{${{about:#_}}:+:$about}}")
    done
    (( $#offers )) && _describe -V %(prog_name)s offers
    [[ $files ]] && _files
    (( compstate[nmatches] ))
}}
(( $+functions[compdef] )) || {{ autoload -Uz compinit && compinit -i; }}
compdef %(complete_func)s %(prog_name)s
"""


@add_completion_class
class _Fish(FishComplete):
    source_template = f"""\
function %(complete_func)s
    set -l typed (commandline -ct)
    set -l words (commandline -cp)
    set -l flag (string match -r -- '^--[^=]*=' "$typed")
    for offer in ({_ASK}=fish_complete \\
            COMP_WORDS="$words" COMP_CWORD="$typed" %(prog_name)s </dev/null 2>/dev/null)
        set -l parts (string split -m 1 , -- $offer)
        if test "$parts[1]" = file
            printf '%%s\\n' "$flag"(__fish_complete_path "$parts[2]")
        else if test "$parts[1]" = plain
            printf '%%s\\n' "$flag$parts[2]"
        end
    end
end
complete --erase --command %(prog_name)s
complete --no-files --keep-order --command %(prog_name)s --arguments '(%(complete_func)s)'
"""

    def format_completion(self, item: CompletionItem) -> str:
        """Releases of click differ in this."""
        return f"{item.type},{item.value}" + (f"\t{' '.join(item.help.split())}" if item.help else "")


_SHELLS = {"bash": _Bash, "zsh": _Zsh, "fish": _Fish}


def answer_shell(cli: click.Command) -> int:
    code = shell_complete(
        cli, {"help_option_names": ["-h", "--help"]}, "stepwire", _VARIABLE, os.environ[_VARIABLE]
    )
    os.close(1)  # a thread that is stuck in the state folder may outlast us, and the shell would wait for it
    return code


@click.command()
@click.argument("shell", type=click.Choice(list(_SHELLS)))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the script with which Tab completes commands, options, jobs and files.

    The jobs are those that Stepwire has stored: Slurm is never asked. If your shell's file is read before
    stepwire is on PATH, write its whole path there.
    """
    click.echo(_SHELLS[shell](ctx.find_root().command, {}, "stepwire", _VARIABLE).source())
