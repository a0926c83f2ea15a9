"""The adapter of Craftax environments."""
