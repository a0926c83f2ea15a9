"""What a run keeps on disk: its settings, metrics, checkpoints and policy."""
