"""The OpenAI dialect: request bodies, and the shapes of responses."""
