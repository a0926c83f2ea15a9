"""What a rollout computes, on any hardware. `popjax.backends` decides how it is scheduled."""
