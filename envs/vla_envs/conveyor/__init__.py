"""An arm sorts blocks from a moving belt into two bins."""
