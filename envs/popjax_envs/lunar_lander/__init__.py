"""The LunarLander environment, in which a policy lands a rocket on a pad between two flags."""
