"""Asking running steps what their tasks do."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from stepwire.fabric.net.client import new_token
from stepwire.schemas import limits
from stepwire.schemas.errors import NotFound, StepwireError, Unreachable
from stepwire.schemas.evidence import Evidence, pack_evidence
from stepwire.schemas.ids import StepKey
from stepwire.schemas.messages import Done, KeepEvidence, Probe, ProbeReport
from stepwire.schemas.status import TaskProbe
from stepwire.srun.backends.base import Backend
from stepwire.srun.diagnosis.case import Case

_PROBES_AT_ONCE = 16
_ASKED_PATIENCE_SECONDS = 6.0
"""For a collector that gives no sign of life, as when its node has crashed."""
_KEEP_PATIENCE_SECONDS = 2.0


def probe_steps(
    backend: Backend, keys: Sequence[StepKey], *, stacks: bool | None, asked: bool
) -> dict[StepKey, list[TaskProbe] | str]:
    """For each step, what its tasks do, or why that is not known."""
    with ThreadPoolExecutor(_PROBES_AT_ONCE) as pool:
        return dict(zip(keys, pool.map(partial(_probe, backend, stacks, asked), keys), strict=True))


def _probe(backend: Backend, stacks: bool | None, asked: bool, key: StepKey) -> list[TaskProbe] | str:
    try:
        with backend.client(key) as client:
            probe = Probe(key, new_token(), stacks is not False, asked)
            seconds = _ASKED_PATIENCE_SECONDS if asked else limits.REQUEST_SECONDS
            return client.call(probe, ProbeReport, patience_seconds=seconds).tasks
    except NotFound:
        return []  # it has just ended
    except StepwireError as error:
        if stacks is None and not isinstance(error, Unreachable):  # a viewer's key may not read stacks
            return _probe(backend, False, asked, key)
        return str(error)


def probe_ras(backend: Backend, key: StepKey, task: int) -> list[TaskProbe]:
    with suppress(StepwireError), backend.client(key) as client:
        probe = Probe(key, new_token(), stacks=True, asked=True, ras_task=task)
        return client.call(probe, ProbeReport, patience_seconds=_ASKED_PATIENCE_SECONDS).tasks
    return []


def keep_look(backend: Backend, case: Case, seconds: float) -> None:
    """Has the step's hub journal its probes. A viewer's key may not, and an earlier release's hub cannot."""
    key, probes = case.state.info.key, list(case.probes)
    seen = Evidence(
        time_ns=case.now_ns, position=case.end, quiet_seconds=seconds, hung=False, probes=probes, asked=True
    )
    with suppress(StepwireError), backend.client(key) as client:
        client.call(
            KeepEvidence(key, pack_evidence(seen), int(seconds)),
            Done,
            patience_seconds=_KEEP_PATIENCE_SECONDS,
        )
