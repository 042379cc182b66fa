"""Sampling what the tasks of a node use, beside the loop that publishes their output."""
