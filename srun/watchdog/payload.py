"""What a hook is told: the verdict of `why`, as it may be sent on."""

from typing import Any

from stepwire.daemons.host.masking import Masker
from stepwire.schemas.errands import Errand
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.ids import BATCH
from stepwire.schemas.text import printable
from stepwire.srun.diagnosis.diagnose import diagnose
from stepwire.srun.diagnosis.render.screen import as_data
from stepwire.srun.reading.sendable import masker_of, sendable, withheld_notes
from stepwire.srun.reading.targets import resolve


def explanation(errand: Errand) -> dict[str, Any]:
    key, masker = errand.step, Masker()
    try:
        name = errand.job_name if key.step == BATCH or errand.check else str(key)
        target = resolve(name, errand.backend, attempt=key.attempt)
        masker = masker_of(target, [hook.environment for hook in errand.hooks])
        job, diagnosis = diagnose(sendable(target, masker), asked=False)
        diagnosis.notes += withheld_notes(diagnosis.steps)
        data = as_data(job, diagnosis)
    except (StepwireError, OSError) as error:  # the event is still worth telling
        data = {"job": key.job, "notes": [printable(str(error))]}
    return dict(masker.data(data))
