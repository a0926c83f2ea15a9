"""The adapter of the one-player games of Pgx."""
