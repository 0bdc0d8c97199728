"""Drafts, how deep to make them, and how they are verified. It knows nothing of robots, text or sockets."""
