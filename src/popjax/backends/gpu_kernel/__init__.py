"""The back end `gpu-kernel`: one GPU thread for each episode, and one kernel launch for each rollout."""
