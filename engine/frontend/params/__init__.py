"""What a caller may ask for, and its validation."""
