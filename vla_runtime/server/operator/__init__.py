"""The operator's side of a server: the page, the routes under /fleet, and what they do."""
