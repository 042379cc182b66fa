"""Log files that were written without Stepwire, made to read like journals."""
