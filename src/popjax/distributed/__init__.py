"""Training on several processes. Each holds the whole learner state and evaluates a shard of the members."""
