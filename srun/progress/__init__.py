"""Progress as data: the numbers in what tasks print. Only readers do this work."""
