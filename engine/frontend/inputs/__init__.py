"""Input processing: from what a caller sends to requests that the core can trust."""
