"""From a script with a fault to a small one that still has it."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from tests.twins.script import Launch, Script


def _simpler(script: Script) -> Iterator[Script]:
    """The boldest first, as each try costs a twin run."""
    fragments = script.fragments
    yield from (Script((fragment,)) for fragment in fragments)
    for index in range(len(fragments)) if len(fragments) > 1 else ():
        yield replace(script, fragments=fragments[:index] + fragments[index + 1 :])
    for setting in script.settings:
        yield replace(script, settings=tuple(each for each in script.settings if each != setting))
    yield replace(script, why_after=None)
    yield replace(script, one_file=False)
    yield replace(script, launch=Launch.SBATCH)
    if script.launch is not Launch.WRAP:
        yield replace(script, shell="/bin/bash")


def shrink(script: Script, still_fails: Callable[[Script], bool]) -> Script:
    tried = {script}
    while True:
        for candidate in _simpler(script):
            if candidate not in tried:
                tried.add(candidate)
                if still_fails(candidate):
                    script = candidate
                    break
        else:
            return script
