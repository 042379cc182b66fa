"""The watchdog's errands: what it does about an event, outside the hub."""
