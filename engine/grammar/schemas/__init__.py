"""JSON Schemas as generators write them: reading them, simplifying them for a grammar, and checking an answer."""
