"""An adapter for each environment library."""
