"""The back end `cpu-kernel`: a whole rollout, loops included, as one compiled kernel on each core."""
