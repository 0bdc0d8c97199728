"""Turns robots' chunk requests into work for a policy."""
