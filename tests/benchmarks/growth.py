"""The cost to a job at ten times the size. Needs root."""

from tests.benchmarks import footprint


def measure():
    return footprint.measure(scale=10)
