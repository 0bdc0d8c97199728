"""`vla train drafter`: trains a head drafter on its target's own outputs."""
