"""Generators of benchmark models. Each runs as `python -m benchmarks.models.GENERATOR OUTPUT_DIRECTORY [NAME...]`."""
