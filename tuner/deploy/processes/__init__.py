"""How a recipe becomes running processes, for deployments and temporary servers alike."""
