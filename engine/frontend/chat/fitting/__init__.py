"""Fits a chat to what its template can take."""
