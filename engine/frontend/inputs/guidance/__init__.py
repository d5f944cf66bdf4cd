"""Writes the grammar of a request, from its structured output and its tools."""
