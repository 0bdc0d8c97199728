"""A package for each family of checkpoints, and beside them what they share. The runtime finds them by entry point."""
