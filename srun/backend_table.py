"""The back ends. Each name is a folder in `backends`, whose backend.py has the class that is given here."""

BACKENDS = {"local": "LocalBackend", "slurm": "SlurmBackend"}
