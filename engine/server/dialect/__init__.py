"""What the API dialects share. A dialect parses a request into the frontend's terms, and writes its response."""
