"""The public entry points: `train`, `resume` and `sweep`."""
