"""Output processing: from the core's tokens to what a caller gets."""
