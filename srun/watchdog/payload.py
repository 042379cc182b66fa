"""What the hooks of an errand are told."""

from stepwire.schemas.errands import Errand
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.ids import BATCH
from stepwire.schemas.steps import StepState
from stepwire.srun.alarms.payload import Occasion, Payload, explain, payload, unexplained
from stepwire.srun.backends.base import Backend
from stepwire.srun.reading.targets import resolve


def payload_of(backend: Backend, errand: Errand, state: StepState | None) -> Payload:
    key, environments = errand.step, [hook.environment for hook in errand.hooks]
    of_job = key.step == BATCH or errand.check
    name = errand.job_name if of_job else f"{errand.job_name}.{key.step}"
    try:
        explained = explain(
            resolve(name if of_job else str(key), errand.backend, attempt=key.attempt), environments
        )
    except (StepwireError, OSError) as error:
        explained = unexplained(key.job, str(error), environments)
    ending = None
    if state and state.outcome and (key.step == BATCH or len(explained.diagnosis.steps) == 1):
        ending = state.outcome.state  # Slurm calls the job running for as long as we are
        if ending == "CANCELLED" and backend.was_requeued(key, errand.job_name):
            ending = "REQUEUED"
    hung = errand.check.told == "hung" if errand.check else None
    return payload(Occasion(event=errand.event, id=name, state=ending, hung=hung), explained)
