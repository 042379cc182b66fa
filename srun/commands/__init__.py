"""Stepwire's own commands."""
