"""The control plane: recipes, deployments, benchmarks and the search."""
