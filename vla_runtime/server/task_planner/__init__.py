"""A served text model that turns a robot's goal into one task after another."""
