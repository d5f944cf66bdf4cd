"""The process that keeps a deployment running, scales it and updates it."""
