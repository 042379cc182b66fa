"""The back end whose own agents launch the tasks."""
