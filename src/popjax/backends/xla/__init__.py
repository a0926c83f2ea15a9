"""The back end `xla`: ordinary XLA operations without data-dependent branches, on a CPU or a GPU."""
