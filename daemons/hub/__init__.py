"""What surrounds a collector wherever it runs: in the controller, or beside a real srun."""
