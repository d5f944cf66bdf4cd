"""The HTTP server. A request for an answer passes through:

process.py, http/      uvicorn accepts the connection
trace.py, origins.py   middleware gives it an id, and checks its origin
app.py, routes.py      its route, one of endpoints.py, reads the body
a dialect's body       turns its fields into prompts and params, and has the frontend make generations of them
limits/                their cost is counted, and they are admitted
response.py            the frontend runs them, while metrics.py counts their tokens
a dialect's builder    turns their text into JSON or events, which response.py sends

The dialects are openai/, responses/, anthropic/ and pooling/. What they share is in dialect/.
"""
