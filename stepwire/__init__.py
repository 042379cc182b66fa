"""Stepwire: live, lossless output for cluster jobs."""

__version__ = "0.1.0"
