"""Finding the settings that carry the most traffic within an SLO."""
