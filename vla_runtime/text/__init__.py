"""Text generation on the draft-verify core. It imports no robot code."""
