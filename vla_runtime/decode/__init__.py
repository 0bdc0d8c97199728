"""The draft-verify core. It knows nothing of robots or sockets."""
