"""The host side of a run: its resolved objects, its loop and its stop rules."""
