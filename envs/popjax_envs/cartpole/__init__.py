"""The CartPole environment, in which a policy balances a pole on a cart."""
