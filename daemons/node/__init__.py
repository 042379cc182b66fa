"""What runs on a node: the agent, the stepd, and their parts."""
