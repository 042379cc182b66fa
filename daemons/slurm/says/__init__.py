"""All that Slurm says, from release 22.05 on, is parsed here and nowhere else. No I/O.

`messages` reads the lines that it puts among a job's output, `sieve` picks those out in a bare Python, and
`listings` reads the answers of its commands.
"""
