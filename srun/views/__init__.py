"""Ways to print a job's output: labelled, coloured, folded, or as JSON."""
