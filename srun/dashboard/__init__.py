"""The terminal dashboard. The journal is its scroll-back buffer: it reads only what is on the screen."""
