"""What people touch: the Python API, commands, dashboard and launch back ends."""
