"""What works at this site, and what to do about the rest."""
