"""Wires a core to its workers, and holds the entry points of their processes."""
