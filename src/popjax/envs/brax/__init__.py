"""Brax's environments, and what MuJoCo Playground shares with them."""

import contextlib
import io

with contextlib.redirect_stdout(io.StringIO()):  # MJX prints two lines if the optional Warp is missing.
    import mujoco.mjx  # noqa: F401
