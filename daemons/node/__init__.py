"""What publishes on a node, whoever launches the tasks."""
