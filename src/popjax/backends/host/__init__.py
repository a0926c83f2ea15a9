"""The back end of environments that step in worker processes."""
