"""A folder for PYTHONPATH, so that a job's Pythons run the sitecustomize in it."""
