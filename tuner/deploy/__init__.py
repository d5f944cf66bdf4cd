"""Starting a recipe's processes, and finding those that run."""
