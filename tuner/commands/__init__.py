"""The commands' bodies. Each loads its input, runs, and reports."""
