"""Repeated training experiments: replications of published studies, and comparisons of settings."""

import popjax  # noqa: F401  (imported before JAX starts, so that JAX creates a device per core)
