"""The `torch` back end: plain operations on any device. The other back ends are checked against it."""
