"""The wire format, and ZeroMQ on both ends of it."""
