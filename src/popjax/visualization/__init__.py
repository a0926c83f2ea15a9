"""Learning curves and replays. None of it needs a display."""
