"""A step on the caller's standard streams: what srun and sattach share."""
