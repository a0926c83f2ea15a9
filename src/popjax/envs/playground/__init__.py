"""The environments of MuJoCo Playground, which have Brax's interface and run on MJX."""
