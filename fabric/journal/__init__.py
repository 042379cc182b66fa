"""Append-only segments per step. docs/protocol.md gives the format."""
