"""Finding the task that explains a hang or a failure."""
