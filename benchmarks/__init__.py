"""Benchmarks. Each is a command, and prints ratios from one interleaved run."""
