"""From frames to labelled lines."""
