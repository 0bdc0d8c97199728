"""`vla serve`: loads what is named, and shares one thread between all who use it."""
