"""`vla serve`: the loop that runs the engine, and its endpoints for ZeroMQ, OpenAI's API, openpi and GR00T."""
