"""The subscriber that writes output files."""
