"""Runs the common clients and agent frameworks against a server on this machine, with their default settings.

Each gets only a base URL, and must finish a streamed answer, a structured answer and a two-step tool loop. The model
decides by itself whether to call the tool, so it must be able to. The script imports nothing of tune:

    tune up HuggingFaceTB/SmolLM3-3B model.quantization=int8 --detach
    python -m venv build/clients
    build/clients/bin/pip install anthropic openai-agents pydantic-ai langchain langchain-openai litellm
    build/clients/bin/python benchmarks/agent_clients.py

It exits with 1 if any of them fails.
"""

import argparse
import asyncio
import importlib.metadata
import json
import os
import sys
import time
from typing import NamedTuple

import pydantic

# No client may trace to its maker, or fetch anything.
QUIET = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
GREET = "Greet me warmly."
DESCRIBE = "Give the name of the capital of Norway, and its country."
ASK = "What is the weather in Oslo? Use the get_weather function."
MAX_ROUNDS = 4  # of a tool loop written here. A model may call again, as the frameworks also let it.
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Returns the weather in a city.", "parameters": PARAMETERS}

asked_cities: list[str] = []


class City(pydantic.BaseModel):
    name: str
    country: str


class Answers(NamedTuple):
    """What a client got for the three tasks."""

    streamed: list[str]
    structured: object
    after_tool: str


def get_weather(city: str) -> str:
    """Returns the weather in a city."""
    asked_cities.append(city)
    return f"It is snowing in {city}."


def user(text: str) -> list[dict]:
    return [{"role": "user", "content": text}]


def chat_tool_loop(create, model: str) -> str:
    request = {"model": model, "tools": [{"type": "function", "function": FUNCTION}]}
    messages = user(ASK)
    for _ in range(MAX_ROUNDS):
        message = create(**request, messages=messages).choices[0].message
        if not message.tool_calls:
            break
        messages.append(message)
        for call in message.tool_calls:
            result = get_weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return message.content


def openai_chat(model: str) -> Answers:
    import openai

    chat = openai.OpenAI().chat.completions
    streamed = [chunk.choices[0].delta.content for chunk in chat.create(model=model, messages=user(GREET), stream=True)]
    structured = chat.parse(model=model, messages=user(DESCRIBE), response_format=City).choices[0].message.parsed
    return Answers(streamed, structured, chat_tool_loop(chat.create, model))


def openai_responses(model: str) -> Answers:
    import openai

    responses = openai.OpenAI().responses
    with responses.stream(model=model, input=GREET) as stream:
        streamed = [event.delta for event in stream if event.type == "response.output_text.delta"]
    structured = responses.parse(model=model, input=DESCRIBE, text_format=City).output_parsed
    request = {"model": model, "tools": [{"type": "function", **FUNCTION}]}
    turn = {"input": ASK}
    for _ in range(MAX_ROUNDS):
        response = responses.create(**request, **turn)
        results = [
            {
                "type": "function_call_output",
                "call_id": item.call_id,
                "output": get_weather(**json.loads(item.arguments)),
            }
            for item in response.output
            if item.type == "function_call"
        ]
        if not results:
            break
        turn = {"previous_response_id": response.id, "input": results}
    return Answers(streamed, structured, response.output_text)


def anthropic_messages(model: str) -> Answers:
    import anthropic

    client = anthropic.Anthropic()
    request = {"model": model, "max_tokens": 1024}
    with client.messages.stream(**request, messages=user(GREET)) as stream:
        streamed = list(stream.text_stream)
    structured = client.messages.parse(**request, messages=user(DESCRIBE), output_format=City).parsed_output
    runner = client.beta.messages.tool_runner(**request, messages=user(ASK), tools=[anthropic.beta_tool(get_weather)])
    return Answers(streamed, structured, runner.until_done().content[-1].text)


def openai_agents(model: str) -> Answers:
    from agents import Agent, Runner, function_tool

    async def run() -> Answers:
        events = Runner.run_streamed(Agent(name="Greeter", model=model), GREET).stream_events()
        raw = [event.data async for event in events if event.type == "raw_response_event"]
        structured = await Runner.run(Agent(name="Atlas", model=model, output_type=City), DESCRIBE)
        forecast = await Runner.run(Agent(name="Forecaster", model=model, tools=[function_tool(get_weather)]), ASK)
        streamed = [event.delta for event in raw if event.type == "response.output_text.delta"]
        return Answers(streamed, structured.final_output, forecast.final_output)

    return asyncio.run(run())


def pydantic_ai(model: str) -> Answers:
    from pydantic_ai import Agent

    async def run() -> Answers:
        async with Agent(f"openai:{model}").run_stream(GREET) as stream:
            streamed = [text async for text in stream.stream_text(delta=True)]
        structured = await Agent(f"openai:{model}", output_type=City).run(DESCRIBE)
        forecast = await Agent(f"openai:{model}", tools=[get_weather]).run(ASK)
        return Answers(streamed, structured.output, forecast.output)

    return asyncio.run(run())


def langchain(model: str) -> Answers:
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(model=model)
    streamed = [chunk.text for chunk in chat.stream(GREET)]
    structured = chat.with_structured_output(City).invoke(DESCRIBE)
    turns = create_agent(chat, [get_weather]).invoke({"messages": user(ASK)})["messages"]
    return Answers(streamed, structured, turns[-1].text)


def litellm(model: str) -> Answers:
    from litellm import completion

    model = f"openai/{model}"
    streamed = [chunk.choices[0].delta.content for chunk in completion(model, user(GREET), stream=True)]
    structured = completion(model, user(DESCRIBE), response_format=City).choices[0].message.content
    return Answers(streamed, City.model_validate_json(structured), chat_tool_loop(completion, model))


# Each with the package whose version is reported.
CLIENTS = {
    openai_chat: "openai",
    openai_responses: "openai",
    anthropic_messages: "anthropic",
    openai_agents: "openai-agents",
    pydantic_ai: "pydantic-ai-slim",
    langchain: "langchain",
    litellm: "litellm",
}


def fault_in(answers: Answers) -> str | None:
    if len(list(filter(None, answers.streamed))) < 2:
        return f"the stream had only {answers.streamed}"
    if not isinstance(answers.structured, City):
        return f"the structured answer is {answers.structured!r}"
    if not asked_cities:
        return f"the tool was not called; the answer is {answers.after_tool!r}"
    if "snow" not in (answers.after_tool or "").lower():
        return f"the last answer does not use the tool's result: {answers.after_tool!r}"
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--port", type=int, default=8000, help="of the server on 127.0.0.1")
    parser.add_argument("--clients", nargs="+", choices=[each.__name__ for each in CLIENTS])
    options = parser.parse_args()
    url = f"http://127.0.0.1:{options.port}"
    key = os.environ.get("TUNE_API_KEY", "none")
    os.environ |= QUIET | {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": key}
    os.environ |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": key}

    import openai

    model = openai.OpenAI().models.list().data[0].id
    num_failed = 0
    for client, package in CLIENTS.items():
        if options.clients and client.__name__ not in options.clients:
            continue
        asked_cities.clear()
        started = time.monotonic()
        try:
            fault = fault_in(client(model))
        except Exception as error:
            fault = f"{error!r:.500}"
        num_failed += fault is not None
        version = importlib.metadata.version(package)
        print(f"{client.__name__} {version}: {fault or 'passed'} ({time.monotonic() - started:.0f} s)", flush=True)
    return int(num_failed > 0)


if __name__ == "__main__":
    sys.exit(main())
