"""Benchmarks. Each returns its figures as a dictionary."""
