"""The frontend: turns prompts into requests for the core, and the core's tokens into text.

`LLM` runs it beside a core in one process. `AsyncLLM` and the HTTP server run it through `AsyncFrontend`. A request
passes through the folders in this order:

    params/    what the caller asks for is validated
    inputs/    the prompt is templated (chat/) and tokenized (text/), and becomes a `Generation`
    routing/   each of its core requests is sent to a replica; `LLM` skips this
    outputs/   the `Generation` takes the core's tokens, and makes text of them (text/)
"""
