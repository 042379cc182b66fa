"""The job layer: first come, first served, counting CPUs."""
