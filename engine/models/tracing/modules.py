"""Builds transformers' model for a config, and sends its attention to a function of ours."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from tune.engine.errors import ConfigError
from tune.engine.models.spec.fallback import ModelSource

ATTENTION = "tune"  # our name in transformers' registries
_HANDLER = "tune_attention"  # the attribute under which a module finds its model's handler

# Takes queries, keys and values as [1, heads, tokens, size], the mask, and the options of transformers' interface.
# Returns [1, tokens, heads, size].
AttentionHandler = Callable[[Tensor, Tensor, Tensor, object, Mapping[str, Any]], Tensor]


@dataclass(frozen=True)
class MaskRule:
    """Takes the place of a mask. A model that computes with its mask, and does not just pass it on, fails on this."""

    allows: Callable[..., Tensor]  # given the indices of the batch, the head, the query and the key


def class_and_config(source: ModelSource) -> tuple[Any, Any]:
    """Returns the class of a causal language model, and its config."""
    values = transformers.PreTrainedConfig._decode_special_floats(json.loads(source.config_json))  # such as infinity
    # A config may name kernels on the hub, or ask for outputs of other forms.
    for key in ("attn_implementation", "_attn_implementation", "experts_implementation", "return_dict"):
        values.pop(key, None)
    model_class: Any
    if source.code_folder:
        config_class, model_class = (
            get_class_from_dynamic_module(values["auto_map"][name], source.code_folder, local_files_only=True)
            for name in ("AutoConfig", "AutoModelForCausalLM")
        )
        return model_class, config_class.from_dict(values)  # type: ignore[attr-defined]
    if str(values.get("model_type")) not in transformers.CONFIG_MAPPING:
        if values.get("auto_map"):
            raise ConfigError("it needs the Python files that come with it, and model.trust_remote_code to run them")
        raise ConfigError(f"{source.code} does not know that type")
    config = transformers.CONFIG_MAPPING[values["model_type"]].from_dict(values)
    if config.is_encoder_decoder:
        raise ConfigError("it is an encoder-decoder")
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ConfigError("transformers has no causal language model of that type")
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if model_class.config_class is config.sub_configs.get("text_config"):  # the class is only the text side
        config = config.get_text_config()
    return model_class, config


def decoder_of(model: Any) -> Any:
    """Returns the part from the embedding to the final norm. Some models give the name "decoder" to their head."""
    decoder = model.get_decoder()
    return decoder if isinstance(decoder, transformers.PreTrainedModel) else model.base_model


def route_attention(model: nn.Module, handler: AttentionHandler) -> None:
    for module in model.modules():
        setattr(module, _HANDLER, handler)


class SplitModel:
    """A causal language model in two calls, so that logits are computed only for the tokens that need them."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._decoder = decoder_of(model)
        self._output_class: Any = None

    @torch.no_grad()
    def hidden_states(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        """Runs a flat batch as one sequence. Given a padding mask, transformers does not search it for sequences."""
        ids = token_ids.long()[None]
        output = self._decoder(
            input_ids=ids, position_ids=positions.long()[None], attention_mask=torch.ones_like(ids), use_cache=False
        )
        self._output_class = type(output)
        return output.last_hidden_state[0]  # type: ignore[no-any-return]

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        """Runs the whole model with its decoder's answer given, since many scale or cap what their head returns."""
        ids = torch.zeros(1, len(hidden), dtype=torch.long, device=hidden.device)
        self._decoder.forward = lambda *_, **__: self._output_class(last_hidden_state=hidden[None])
        try:
            return self._model(input_ids=ids, use_cache=False).logits[0]  # type: ignore[no-any-return]
        finally:
            del self._decoder.forward


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: object = None, **options: Any
) -> tuple[Tensor, None]:
    return getattr(module, _HANDLER)(query, key, value, attention_mask, options), None


def _mask_rule(mask_function: Callable[..., Tensor], **_: object) -> MaskRule:
    return MaskRule(mask_function)


transformers.AttentionInterface.register(ATTENTION, _attend)
transformers.AttentionMaskInterface.register(ATTENTION, _mask_rule)
