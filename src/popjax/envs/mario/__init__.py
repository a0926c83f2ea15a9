"""The adapter of the Mario benchmark."""
