"""Moving bytes: publisher, collector, journal, subscriber. Knows nothing of processes or jobs."""
