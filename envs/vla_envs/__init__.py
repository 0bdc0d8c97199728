"""Simulators. The runtime finds them through entry points."""
