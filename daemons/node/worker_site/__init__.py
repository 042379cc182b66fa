"""A folder for PYTHONPATH, so that a launcher's workers run the sitecustomize in it."""
