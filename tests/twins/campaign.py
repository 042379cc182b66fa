"""Many seeds at once, and the report on those that fail."""

import textwrap
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import partial

from tests.twins.generator import generate
from tests.twins.script import Script
from tests.twins.shrinking import shrink
from tests.twins.side import run_side
from tests.twins.site import Site
from tests.twins.trial import RunSide, Verdict, judge

Judge = Callable[[RunSide, Script], Verdict]


def _indented(text: str) -> str:
    return textwrap.indent(text, "      ").strip()


@dataclass
class Result:
    seed: int
    script: Script
    verdict: Verdict

    def __str__(self) -> str:
        lines = [f"seed {self.seed}: {', '.join(each.name for each in self.script.fragments)}"]
        lines += [f"  {subject}: {_indented(text)}" for subject, text in self.verdict.faults.items()]
        lines += [
            f"  plain Slurm varies in {subject}: {text}" for subject, text in self.verdict.unsteady.items()
        ]
        return "\n".join(lines)


class Campaign:
    def __init__(self, site: Site, jobs: int, judge: Judge = judge) -> None:
        self._site, self._jobs = site, jobs
        self._judge = partial(judge, partial(run_side, site))

    def _try(self, seed: int) -> Result:
        script = generate(seed)
        return Result(seed, script, self._judge(script))

    def run(self, seeds: Iterable[int], tell: Callable[[Result], None] = lambda result: None) -> list[Result]:
        """Leaves out the seeds that need what the site lacks."""
        pool = ThreadPoolExecutor(self._jobs)
        try:
            runs = [
                pool.submit(self._try, seed) for seed in seeds if not generate(seed).has(self._site.lacks)
            ]
            for run in as_completed(runs):
                tell(run.result())
        finally:
            pool.shutdown(cancel_futures=True)
        return [run.result() for run in runs]

    def _shrunk(self, result: Result) -> str:
        smallest = result

        def still_fails(script: Script) -> bool:
            nonlocal smallest
            verdict = self._judge(script)
            if fails := bool(verdict.faults.keys() & result.verdict.faults.keys()):
                smallest = Result(result.seed, script, verdict)
            return fails

        shrink(result.script, still_fails)
        again = f"python -m tests.twins --seeds {result.seed} --stepwire {self._site.stepwire}"
        return f"{smallest}\n{textwrap.indent(str(smallest.script), '    ')}  to run it again: {again}"

    def shrink(self, failures: list[Result]) -> str:
        with ThreadPoolExecutor(self._jobs) as pool:
            return "\n\n".join(pool.map(self._shrunk, failures))
