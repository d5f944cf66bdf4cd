"""The engine's settings: their schema, how one is declared, and their names in Python."""
