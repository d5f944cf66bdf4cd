"""Runs a search: sets it up, chooses its strategy, and takes it through trials to a certificate."""
