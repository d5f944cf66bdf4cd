"""HTTP plumbing that knows no API dialect."""
