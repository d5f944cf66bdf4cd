"""The routes whose answers are vectors, labels or scores, in the shapes of OpenAI, Cohere and vLLM."""
