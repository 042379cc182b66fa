"""What the ranks of a job have used, what is wrong with that, and what to ask for next time."""
