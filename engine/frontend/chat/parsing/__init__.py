"""The streaming parser of replies."""
