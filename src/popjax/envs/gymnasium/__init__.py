"""Gymnasium environments, which the host back end steps in worker processes."""
