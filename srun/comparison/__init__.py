"""What differs between two runs: `stepwire diff`, and the note that `why` adds."""
