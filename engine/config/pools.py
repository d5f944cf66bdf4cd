"""How a deployment's replicas divide into pools. A slot is the devices of one replica."""

from dataclasses import dataclass
from typing import Literal

from tune.engine.config.knobs import Span

# Without a prefill pool, the decode pool does everything.
Role = Literal["decode", "prefill"]
MOST_REPLICAS = 1024


@dataclass(frozen=True)
class Pool:
    role: Role
    min: int
    max: int
    tensor: int
    slots: range  # in the order in which it takes them; pools of one tensor size share theirs


def divide(
    data: int | Span, prefill: int | Span, decode: int | Span | None, tensor: int, prefill_tensor: int
) -> list[Pool]:
    """Returns the decode pool, and then any prefill pool. Beside those, `data` above 1 is the most of both together."""
    if not prefill and decode is None:
        return [Pool("decode", *(size := Span.of(data)), tensor, range(size.max))]
    if isinstance(data, Span):
        raise ValueError("each pool has a range of its own, so parallel.data must be a number")
    first = Span.of(prefill)
    second = Span.of(decode or 1) if decode or data == 1 else Span(max(data - first.max, 1), max(data - first.min, 1))
    least, most = first.min + second.min, first.max + second.max
    total = most if data == 1 else data
    if not least <= total <= most:
        sizes = f"{least} to {most}" if least < most else least
        raise ValueError(
            f"the pools have {sizes} replicas together, but parallel.data is {data}; parallel.data=1 lifts that limit"
        )
    if total > MOST_REPLICAS:
        raise ValueError(f"the pools have more than {MOST_REPLICAS} replicas together")
    if not prefill:
        return [Pool("decode", second.min, total, tensor, range(total))]
    if tensor == prefill_tensor:
        return [
            Pool("decode", second.min, min(second.max, total - first.min), tensor, range(total)),
            Pool("prefill", first.min, min(first.max, total - second.min), tensor, range(total)[::-1]),
        ]
    if total < most:
        raise ValueError("pools of different tensor sizes cannot share devices, so leave parallel.data out")
    return [
        Pool("decode", *second, tensor, range(second.max)),
        Pool("prefill", *first, prefill_tensor, range(second.max, total)),
    ]
