"""Scores weights and trained policies."""
