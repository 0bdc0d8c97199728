"""Simulators, and drivers for real robots. The runtime finds them through entry points."""
