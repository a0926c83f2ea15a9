"""The entry point of the processes that `bench.processes.iterate_in_child` starts."""

import sys

import popjax  # noqa: F401  (imported before JAX starts, so that JAX creates a device per core)
from bench.processes import serve_request

if __name__ == "__main__":
    serve_request(sys.argv[1])
