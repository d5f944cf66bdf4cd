"""The commands that list, check, convert or plan recipes. None of them starts a deployment."""
