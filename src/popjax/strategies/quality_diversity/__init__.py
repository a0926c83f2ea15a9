"""Strategies that keep the best solution of each behavior, or that search for new behaviors."""
