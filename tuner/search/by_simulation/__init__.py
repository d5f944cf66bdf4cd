"""The search strategy that ranks settings in the simulator, and its parts."""
