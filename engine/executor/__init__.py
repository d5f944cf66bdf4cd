"""Ways to run a step on workers."""
