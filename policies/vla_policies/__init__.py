"""Policies and action codecs. The runtime finds them through entry points."""
