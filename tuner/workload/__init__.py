"""What a benchmark sends: random requests, prompts from a file, or a trace."""
