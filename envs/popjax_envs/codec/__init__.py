"""Converts between an environment's own observations and actions, and a policy's flat vectors.

One codec serves gymnax (in JAX), Gymnasium (in NumPy) and trained policies. It is plain data, so a policy
file holds it and needs no environment.
"""

from popjax_envs.codec.codec import LATEST_ENCODING, Codec

__all__ = ["LATEST_ENCODING", "Codec"]
