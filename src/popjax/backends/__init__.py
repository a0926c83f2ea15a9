"""Back ends: the ways to compute a rollout. They differ in schedule, never in logic."""
