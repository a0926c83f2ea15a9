"""The settings of a run and their defaults. Imports no JAX."""
