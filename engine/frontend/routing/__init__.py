"""Chooses a replica for each request, and talks to its core."""
