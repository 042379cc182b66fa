"""What the watchdog and `wait` share: the judge of hangs, and what is told of an event."""
