"""Answers that a program can parse: JSON that is held to a schema, and calls of tools."""
