"""Episodes on a simulator, with their reports and pictures."""
