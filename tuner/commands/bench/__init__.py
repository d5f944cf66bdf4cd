"""The `tune bench` commands."""
