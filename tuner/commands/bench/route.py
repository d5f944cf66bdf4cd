"""Chooses the route that a benchmark sends to, from --backend, --endpoint and the workload."""

from tune.engine.errors import ConfigError
from tune.tuner.bench.target import CHAT, COMPLETIONS, RESPONSES, ROUTES, Api, api_of, route_for
from tune.tuner.commands.bench.flags import ServerFlags, WorkloadFlags
from tune.tuner.commands.bench.overrides import wants_chat_template
from tune.tuner.recipe.schema import Task
from tune.tuner.report.terminal import say
from tune.tuner.workload.dataset import Dataset

# vLLM's backends, with the task and the route of each.
_BACKENDS: dict[str, tuple[Task, str | None]] = {
    "openai": ("generate", None),
    "vllm": ("generate", None),
    "openai-chat": ("generate", CHAT),
    "openai-responses": ("generate", RESPONSES),
    "openai-embeddings": ("embed", None),
    "vllm-pooling": ("embed", "/pooling"),
    "vllm-rerank": ("rerank", None),
}
_APIS: dict[Task, tuple[Api, ...]] = {
    "generate": ("completions", "chat", "responses"),
    "embed": ("texts",),
    "classify": ("texts",),
    "rerank": ("rerank",),
}


def task_asked_by(flags: ServerFlags) -> Task | None:
    """Returns the task that --backend or --endpoint implies, if any."""
    if flags.backend and flags.backend not in _BACKENDS:
        raise ConfigError(f"--backend {flags.backend} is not supported; tune sends text, with {', '.join(_BACKENDS)}")
    if flags.backend:
        return _BACKENDS[flags.backend][0]
    api = api_of(flags.endpoint or COMPLETIONS)
    if api == "texts":
        return "classify" if str(flags.endpoint).endswith("classify") else "embed"
    return "rerank" if api == "rerank" else None


def choose_route(dataset: Dataset, workload: WorkloadFlags, server: ServerFlags) -> str:
    """Raises ConfigError for an --endpoint that does not take the workload's requests."""
    of_backend = _BACKENDS[server.backend][1] if server.backend else None
    route = server.endpoint or of_backend or route_for(dataset.task, dataset.has_messages)
    api = api_of(route)
    if api not in _APIS[dataset.task]:
        raise ConfigError(f"{route} does not take requests to {dataset.task}; expected one like {ROUTES[dataset.task]}")
    if workload.logprobs is not None and api != "completions":
        raise ConfigError(f"--logprobs is a field of {COMPLETIONS}; for {route}, give its own with --extra-body")
    if api != "completions":
        return route
    if dataset.has_messages:
        raise ConfigError(f"the workload has messages, which --endpoint {route} does not take")
    if wants_chat_template(workload):
        say("The questions go to the chat route, which applies the chat template; --skip-chat-template turns that off.")
        return route.rstrip("/").removesuffix("/completions") + "/chat/completions"
    if workload.dataset_name == "custom" and not workload.skip_chat_template:
        say("The prompts are sent as they are. To put them in the chat template as vLLM does: --backend openai-chat")
    return route
