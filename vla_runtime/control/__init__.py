"""The robot side: clock, timeline, safety limits and the loop. Never imports torch."""
