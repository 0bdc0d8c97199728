"""A small flow policy for the conveyor, built like pi0.5 and run by the same code."""
