"""The Python API. `import stepwire` offers all of it."""
