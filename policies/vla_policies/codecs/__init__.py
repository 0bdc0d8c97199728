"""Ways to spell a chunk of actions as tokens. None needs torch."""
