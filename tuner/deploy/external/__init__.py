"""Servers that are not tune's own."""
