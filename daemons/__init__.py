"""Long-running processes: controller, agent, stepd, logger."""
