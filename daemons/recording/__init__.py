"""Recording what a run was, for `stepwire diff`. It only reads, and never on a hub's loop."""
