"""Forwarding node-local files as streams of a step."""
