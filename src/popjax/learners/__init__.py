"""The pure training algorithms."""
