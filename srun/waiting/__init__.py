"""`stepwire wait`: watching a job from outside until something happens that matters."""
