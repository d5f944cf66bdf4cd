"""A request's way through the pools. It has no socket or clock, so a simulation can drive it."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from tune.engine.config.pools import Role
from tune.engine.config.schema import EngineConfig
from tune.engine.frontend.routing.router import Router
from tune.engine.protocol import NewRequest, NewTokens


class _Replica(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def role(self) -> Role: ...
    @property
    def is_draining(self) -> bool: ...


class InFlightRequest(NamedTuple):
    """The replicas that take requests."""

    decoders: list[str]
    prefillers: list[str]

    @classmethod
    def among(cls, replicas: Iterable[_Replica]) -> "InFlightRequest":
        """One that drains is used only to decode, and only if no other can."""
        names: dict[tuple[Role, bool], list[str]] = {}
        for each in replicas:
            names.setdefault((each.role, each.is_draining), []).append(each.name)
        decoders = names.get(("decode", False)) or names.get(("decode", True), [])
        return cls(decoders, names.get(("prefill", False), []))


class DisaggregatedRequest:
    """A long prompt goes to a prefill replica first. However that ends, a decode replica computes what it lacks."""

    def __init__(self, request: NewRequest) -> None:
        self.request = replace(request, output_token_ids=[])  # with its tokens so far
        self.is_at_prefill = False
        self._prefill: NewTokens | None = None

    def next_leg(
        self, config: EngineConfig, router: Router, replicas: InFlightRequest, new_lease: Callable[[], str]
    ) -> tuple[str, NewRequest]:
        """Returns where to send what. Call it again when the prefill is done, or a replica is lost."""
        request, size = self.request, config.cache.block_size
        prompt, salt = request.prompt_token_ids, request.cache_space
        needs_all_states = request.sampling.prompt_logprobs is not None or request.embeds
        may_split = not self.is_at_prefill and not needs_all_states
        least = max(config.disaggregation.min_prompt_tokens, size + 1)
        name = router.choose(replicas.decoders, prompt, salt, replicas.prefillers * may_split, least)
        self.is_at_prefill = name in replicas.prefillers
        if not self.is_at_prefill:
            return name, request
        # The decode replica computes the last block by itself, for the logits.
        request.lease, head = request.lease or new_lease(), prompt[: (len(prompt) - 1) // size * size + 1]
        return name, NewRequest(
            request.request_id,
            head,
            1,
            priority=request.priority,
            cache_salt=request.cache_salt,
            adapter=request.adapter,
            lease=request.lease,
            is_prefill=True,
            group=request.group,
        )

    def take(self, new: NewTokens) -> bool:
        """Returns whether it is for the caller. What a prefill replica has computed does not count as cached."""
        if self.is_at_prefill:
            self._prefill = new
            return False
        if self._prefill:
            new.num_cached_tokens = min(new.num_cached_tokens, self._prefill.num_cached_tokens)
            new.prefill_s += self._prefill.prefill_s * bool(new.prefill_s)
        self.request.output_token_ids += new.token_ids
        return True
