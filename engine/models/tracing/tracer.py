"""Runs a model once on the meta device, which has shapes and no numbers, and refuses what a flat batch would break.

A step holds pieces of many requests as one sequence. That is right only if tokens meet nowhere but in the attention
interface, under a plain causal mask, and if a token's position comes only from `position_ids`.

As a program, it reads a `ModelSource` from its input, and writes the trace or the refusal.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tune.engine.errors import ConfigError
from tune.engine.models.spec.fallback import AttentionCall, ModelSource, Trace
from tune.engine.models.tracing.modules import (
    ATTENTION,
    MaskRule,
    SplitModel,
    class_and_config,
    decoder_of,
    route_attention,
)

_TOKENS = 37  # a prime, which no other dimension is likely to equal
_DEFAULT_CONTEXT_LEN = 2048  # where the config names none
_LONGEST_MASK = 1 << 24
_PLAIN_LAYERS = {"full_attention", "sliding_attention", "attention"}
_APPLIED_OPTIONS = {"scaling", "softcap", "s_aux"}
# The mask decides on windows and causality, as it does in transformers' eager attention.
_IDLE_OPTIONS = {"dropout", "sliding_window", "is_causal", "position_ids", "use_cache", "cache_position"}
_ROW_MOVES = ("index", "gather", "scatter")  # the names of ops that only pick rows or put them back


def answer(source: ModelSource) -> Trace | str:
    """Returns a model's trace, or the reason for which it cannot run."""
    try:
        return _trace(source)
    except ConfigError as error:
        return str(error)
    except Exception as error:  # a model's own code may raise anything
        message = " ".join(str(error).split())
        if MaskRule.__name__ in message:
            return "it computes with its attention mask, as for ALiBi or sparse attention"
        return f"a trial run without weights failed with {type(error).__name__}: {message:.300}"


def _trace(source: ModelSource) -> Trace:
    model_class, config = class_and_config(source)
    text_config = config.get_text_config()
    _check_declarations(model_class, text_config)
    with torch.device("meta"):
        # The shapes in this form of experts do not depend on the routing.
        experts = "batched_mm" if model_class._can_set_experts_implementation() else None
        model = model_class._from_config(
            config, attn_implementation=ATTENTION, experts_implementation=experts, dtype=torch.float32
        ).eval()
    _check_modules(decoder_of(model))

    context_len = getattr(text_config, "max_position_embeddings", None) or _DEFAULT_CONTEXT_LEN
    seen: list[tuple[Tensor, Tensor, Tensor, object]] = []

    def record(query: Tensor, key: Tensor, value: Tensor, mask: object, options: Mapping[str, Any]) -> Tensor:
        _check_options(options, heads=query.shape[1])
        seen.append((query, key, value, mask))
        return query.new_empty(1, query.shape[2], query.shape[1], value.shape[3])

    route_attention(model, record)
    split = SplitModel(model)
    ids = torch.zeros(_TOKENS, dtype=torch.long, device="meta")
    with _FlatBatchGuard():
        hidden = split.hidden_states(ids, ids)
        logits = split.logits(hidden)
    if not seen:
        raise ConfigError("it does not use transformers' attention interface")
    if hidden.shape[:-1] != (_TOKENS,) or logits.shape[:-1] != (_TOKENS,):
        raise ConfigError("it does not give one state and one row of logits for each token")

    masks = {id(mask): mask for *_, mask in seen}  # most layers share theirs
    window_of = {key: _window(mask, context_len) for key, mask in masks.items()}
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    tables = {parameter for table in (embedding, head) if table for parameter in table.parameters()}
    widths = [each.out_features for each in model.modules() if isinstance(each, nn.Linear) and each is not head]
    if logits.shape[1] > embedding.weight.shape[0]:
        raise ConfigError("its head has more tokens than its embedding")
    return Trace(
        architecture=model_class.__name__,
        vocab_size=logits.shape[1],
        hidden_size=hidden.shape[1],
        widest_output=max(widths, default=4 * hidden.shape[1]),
        context_len=context_len,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        table_parameters=sum(parameter.numel() for parameter in tables),
        calls=tuple(_call(query, key, value, window_of[id(mask)]) for query, key, value, mask in seen),
        settings=frozenset([*(field.name for field in dataclasses.fields(config)), *config.attribute_map]),
    )


def _check_declarations(model_class: Any, config: Any) -> None:
    if others := set(getattr(config, "layer_types", None) or ()) - _PLAIN_LAYERS:
        raise ConfigError(f"it has layers of the type {min(others)!r:.60}, and only full and sliding attention can run")
    if not model_class._can_set_attn_implementation():
        raise ConfigError("it does not use transformers' attention interface")


def _check_modules(decoder: nn.Module) -> None:
    for module in decoder.modules():
        if hasattr(module, "create_position_ids_from_input_ids"):
            raise ConfigError("it counts positions from its padding token, as RoBERTa does")
        declared = getattr(module, "rope_type", "default")
        for kind in map(str, declared.values() if isinstance(declared, dict) else [declared]):
            if "dynamic" in kind or kind == "longrope":
                raise ConfigError(f"its rope type {kind!r:.40} changes with the longest request in a batch")


def _check_options(options: Mapping[str, Any], heads: int) -> None:
    for name in sorted(options.keys() - _APPLIED_OPTIONS - _IDLE_OPTIONS):
        if options[name] is not None and options[name] is not False and not name.startswith(("output_", "return_")):
            raise ConfigError(f"its attention takes {name}, which the paged kernels lack")
    if (sinks := options.get("s_aux")) is not None and sinks.numel() != heads:
        raise ConfigError("its attention has other sinks than one for each head")


def _call(query: Tensor, key: Tensor, value: Tensor, window: int) -> AttentionCall:
    _, heads, _, key_size = query.shape
    kv_heads = key.shape[1]
    if any(each.shape[0] != 1 or each.shape[2] != _TOKENS for each in (query, key, value)):
        raise ConfigError("its attention reads other keys than one for each token")
    if heads % kv_heads or value.shape[1] != kv_heads:
        raise ConfigError(f"its {heads} attention heads cannot share {kv_heads} KV heads")
    return AttentionCall(heads=heads, kv_heads=kv_heads, key_size=key_size, value_size=value.shape[3], window=window)


def _window(mask: object, context_len: int) -> int:
    """Returns the window of a causal mask, or 0 if it has none within the context. Refuses any other mask."""
    if not isinstance(mask, MaskRule):
        raise ConfigError("its attention has no causal mask, or one of its own making")
    length = min(context_len, _LONGEST_MASK)
    keys = torch.arange(length)
    zero = torch.tensor(0)

    def allowed(query: int) -> Tensor:
        return mask.allows(zero, zero, torch.tensor(query), keys).expand(length)

    window = int(allowed(length - 1).sum())
    for query in {0, 1, window - 1, window, window + 1, length // 2, length - 1}:
        if 0 <= query < length and not allowed(query).equal((keys <= query) & (keys > query - window)):
            raise ConfigError("its attention is neither causal nor in a sliding window, but bidirectional or chunked")
    return window if window < length else 0


class _FlatBatchGuard(TorchDispatchMode):
    """Watches every op of a forward pass for what would be wrong in a flat batch.

    A model may number the tokens with `arange` to move rows about, as for experts. It must not compute with those
    numbers, since they are not the tokens' positions.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._numberings: dict[int, Tensor] = {}  # by id; holding them keeps the ids unique

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        inputs = list(_tensors_in((args, kwargs)))
        if name.startswith("convolution"):
            raise ConfigError("it has convolutional layers")
        if name.startswith(("_local_scalar_dense", "nonzero")) and inputs[0].is_meta:
            raise ConfigError("its code branches on the values in a batch, so it cannot be checked without its weights")
        result = func(*args, **kwargs or {})
        is_numbering = name.startswith("arange") and result.numel() == _TOKENS
        if is_numbering or any(id(each) in self._numberings for each in inputs):
            for output in _tensors_in(result):
                if not output.is_floating_point():
                    self._numberings[id(output)] = output
                elif not name.startswith(_ROW_MOVES):
                    raise ConfigError("it counts positions by itself, and does not take them from position_ids")
        return result


def _tensors_in(values: object) -> Iterator[Tensor]:
    return (each for each in tree_leaves(values) if isinstance(each, Tensor))


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):  # a model's code may print
        found = answer(msgspec.json.decode(sys.stdin.buffer.read(), type=ModelSource))
    sys.stdout.buffer.write(msgspec.json.encode(found))
