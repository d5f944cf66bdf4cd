"""What a recipe would take of a machine, and what it would change in a deployment."""
