"""The loss has become NaN or infinite."""

import math

from stepwire.schemas.progress import place_in
from stepwire.srun.diagnosis.causes.finding import Finding, Findings
from stepwire.srun.diagnosis.read.facts import Facts


def find(facts: Facts) -> Findings:
    if bad := facts.bad_loss:
        cause = f"the loss is {'NaN' if math.isnan(bad.value) else 'infinite'}"
        if step := place_in(bad.line):
            cause += f" from {step}" if bad.exact else f" from {step} or earlier"
        evidence = [f"first seen in: {bad.line.strip()}"]
        evidence += [f"it had been far too high since: {bad.rise.strip()}"] * bool(bad.rise)
        advice = ["stepwire metrics {job} --log"]
        yield Finding("diverged", [], cause, cause, evidence, remark=cause, fault="code", advice=advice)
