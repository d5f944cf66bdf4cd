"""Small chat templates, one for each way to write tool calls. The turns around the calls are the same in all."""

_CHAT = (
    "<s>{% if tools %}[tools]{{ tools | tojson }}</s>{% endif %}"
    "{% for m in messages %}CHECKS[{{ m.role }}]{% if m.reasoning_content %}THOUGHT{% endif %}"
    "{% if m.role == 'assistant' and m.content %}BEFORE{% endif %}{{ m.content }}"
    "{% if m.tool_calls %}OPENING{% for call in m.tool_calls %}{% set f = call.function %}CALL"
    "{% if not loop.last %}SEPARATOR{% endif %}{% endfor %}CLOSING{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]START{% endif %}"
)
_THINK = "<think>↵{{ m.reasoning_content }}↵</think>↵↵"
_JSON = "{{ f.arguments | tojson }}"
_BARE = "{{ value if value is string else value | tojson }}"
_GEMMA_VALUE = (
    "{% macro write(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, each in v | dictsort %}{{ k }}:{{ write(each) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for each in v %}{{ write(each) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def template(call="", *, opening="", separator="", closing="", thought=_THINK, before="", start="", checks=""):
    """`call` has the function as `f`, and `checks` each message as `m`. ↵ is a line break that Jinja does not trim."""
    parts = {"OPENING": opening, "SEPARATOR": separator, "CLOSING": closing, "THOUGHT": thought, "BEFORE": before}
    text = _CHAT.replace("CALL", call).replace("START", start).replace("CHECKS", checks)
    for name, part in parts.items():
        text = text.replace(name, part)
    return text.replace("↵", "{{ '\\n' }}")


def refuses(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('refused') }}}}{{% endif %}}"


def _each_argument(text):
    return f"{{% for key, value in f.arguments.items() %}}{text}{{% endfor %}}"


HERMES_CALL = '<tool_call>↵{"name": "{{ f.name }}", "arguments": ' + _JSON + "}↵</tool_call>"
LLAMA_CALL = "{{ '{' }}" + '"name": "{{ f.name }}", "parameters": ' + _JSON + "}"
_PYTHON_CALL = "{{ f.name }}(" + _each_argument("{{ key }}={{ value | tojson }}{{ ', ' if not loop.last }}") + ")"

BY_FORMAT = {
    "hermes": template(HERMES_CALL, separator="↵"),
    "llama3": template(LLAMA_CALL, separator="; "),
    "mistral": template("[TOOL_CALLS]{{ f.name }}[ARGS]" + _JSON, thought="[THINK]{{ m.reasoning_content }}[/THINK]"),
    "mistral, as a list": template(
        "{{ '{' }}" + '"name": "{{ f.name }}", "arguments": ' + _JSON + ', "id": "{{ call.id }}"}',
        opening="[TOOL_CALLS][",
        separator=", ",
        closing="]",
    ),
    "qwen3-coder": template(
        "<tool_call>↵<function={{ f.name }}>↵"
        + _each_argument("<parameter={{ key }}>↵" + _BARE + "↵</parameter>↵")
        + "</function>↵</tool_call>",
        separator="↵",
    ),
    "glm": template(
        "<tool_call>{{ f.name }}"
        + _each_argument("<arg_key>{{ key }}</arg_key><arg_value>" + _BARE + "</arg_value>")
        + "</tool_call>"
    ),
    "gemma4": _GEMMA_VALUE
    + template(
        "<|tool_call>call:{{ f.name }}{{ write(f.arguments) }}<tool_call|>",
        thought="<|channel>thought↵{{ m.reasoning_content }}↵<channel|>",
    ),
    "deepseek-v3": template(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}↵```json↵" + _JSON + "↵```<｜tool▁call▁end｜>",
        opening="<｜tool▁calls▁begin｜>",
        separator="↵",
        closing="<｜tool▁calls▁end｜>",
    ),
    "lfm2": template(_PYTHON_CALL, opening="<|tool_call_start|>[", separator=", ", closing="]<|tool_call_end|>"),
    "harmony": template(
        "<|channel|>commentary to=functions.{{ f.name }} <|constrain|>json<|message|>" + _JSON,
        separator="<|end|><|start|>assistant",
        thought="<|channel|>analysis<|message|>{{ m.reasoning_content }}<|end|><|start|>assistant",
        before="<|channel|>final<|message|>",
    ),
    # No model writes this one, so all that is known of it comes from its template.
    "derived": template(
        '<do what="{{ f.name }}">' + _each_argument("<{{ key }}>" + _BARE + "</{{ key }}>") + "</do>",
        opening="<todo>",
        closing="</todo>",
        thought="<hm>{{ m.reasoning_content }}</hm>",
    ),
}
# It thinks if it is asked to, and never otherwise.
AGENT = template(
    HERMES_CALL, separator="↵", start="{% if enable_thinking %}<think>↵{% else %}<think></think>{% endif %}"
)
