"""The adapter of Jumanji environments."""
