"""The adapter of gymnax environments."""
