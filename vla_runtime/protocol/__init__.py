"""The wire between robots and engines: messages, frames, keys, and the robot's end of a connection."""
