"""The OpenAI-compatible HTTP API, on a text engine. It imports no robot code."""
