"""Twin runs: the same generated job script on plain Slurm and under Stepwire. See `python -m tests.twins -h`.

script, fragments, generator   what is run
kit, programs/                 the programs and data that the scripts use
site, side                     the cluster; one run of a script on it
comparison, allowed, journal   what must agree; what may differ; what a viewer must have seen
trial, shrinking               the verdict on a script; a smaller script with the same fault
"""
