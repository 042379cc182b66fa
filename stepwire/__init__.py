"""Stepwire: live, lossless output for cluster jobs."""
