"""Functions to offer a model, and chat templates that know of them."""

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"enum": ["Paris", "Oslo"]},
                "days": {"type": "integer", "minimum": 1, "maximum": 14},
            },
            "required": ["city", "days"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "get_time"}}

_TURNS = (
    "<s>{{ tools | tojson if tools }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for c in m.tool_calls or [] %}OPEN{{ c.function | tojson }}CLOSE{% endfor %}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]START{% endif %}"
)
HERMES = _TURNS.replace("OPEN", "<tool_call>").replace("CLOSE", "</tool_call>").replace("START", "")
LLAMA3 = _TURNS.replace("OPEN", "").replace("CLOSE", "").replace("START", "")
THINKING = HERMES.replace(
    "[assistant]", "[assistant]{{ '<think></think>' if enable_thinking is false else '<think>\\n' if forced else '' }}"
)
