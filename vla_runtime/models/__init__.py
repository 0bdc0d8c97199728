"""Networks and what they need to run: our own transformer, a fallback to transformers, the cache, the costs."""
