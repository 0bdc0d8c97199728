"""Drives hardware from a remote engine. Never imports torch."""
