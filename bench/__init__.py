"""Benchmarks of popjax against baselines. Run `python -m bench --help`."""
