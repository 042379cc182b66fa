"""Append-only segments per step. docs/internals/protocol.md gives the format."""
