"""Whether a job will run out of time or memory. `foresee.py` has the one way to ask."""
