"""The story of a job: its attempts, why each ended, what was done about it, and how far it got."""
