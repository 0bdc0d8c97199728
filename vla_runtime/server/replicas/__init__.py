"""`vla serve --replicas`: several engines on Ray, behind one address for robots and one for HTTP."""
