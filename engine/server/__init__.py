"""The OpenAI-compatible HTTP server. A request for a completion passes through:

process.py, http/             uvicorn accepts the connection
trace.py, origins.py          middleware gives it an id, and checks its origin
app.py, routes.py             its route reads the body
openai/bodies.py              the body becomes prompts and params, and the frontend makes generations of them
limits/                       their cost is counted, and they are admitted
response.py                   the frontend runs them, while metrics.py counts their tokens
openai/response_builders.py   their text becomes JSON, which response.py sends
"""
