"""Robots' sessions and requests, their admission, and the one scheduler that decides what runs next."""
