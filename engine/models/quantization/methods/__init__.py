"""The quantization methods. Each is one function from its part of a config.json to rules."""

from collections.abc import Callable

from tune.engine.errors import ConfigError
from tune.engine.models.quantization.methods import compressed_tensors, floats, integers, modelopt
from tune.engine.models.quantization.methods.rules import Method
from tune.engine.models.spec.hf_config import HfConfig

METHODS: dict[str, Callable[[HfConfig], Method]] = {
    "auto-round": integers.read_auto_round,
    "awq": integers.read_awq,
    "compressed-tensors": compressed_tensors.read,
    "fbgemm_fp8": floats.read_fbgemm,
    "fp8": floats.read_fp8,
    "gptq": integers.read_gptq,
    "modelopt": modelopt.read,
}
_OTHER_SPELLINGS = {
    "compressed_tensors": "compressed-tensors",
    "intel/auto-round": "auto-round",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
}


def read(config: HfConfig) -> Method | None:
    """Returns the method of a config.json, if it has one. ModelOpt's own file comes in it as `hf_quant_config`."""
    settings = _settings_in(config)
    if not settings.values:
        return None
    name = str(settings.get("quant_method", "modelopt" if "quant_algo" in settings.values else None)).lower()
    name = _OTHER_SPELLINGS.get(name, name)
    if name == "mxfp4" and config.get("model_type") == "gpt_oss":  # transformers defines it for no other family
        return floats.read_mxfp4(settings)
    if name not in METHODS:
        given = settings.get("quant_method")
        fault = f"quant_method {given!r:.40} is not supported" if given else "its config names no quant_method"
        raise ConfigError(f"{fault}; supported: {', '.join(METHODS)}")
    return METHODS[name](settings.with_values(dtype=config.dtype))


def _settings_in(config: HfConfig) -> HfConfig:
    """config.json counts before ModelOpt's own file, unless all it has is ModelOpt's name."""
    places = (
        config.section("quantization_config"),
        config.section("text_config").section("quantization_config"),
        config.section("compression_config"),  # as compressed-tensors first called it
    )
    settings = next((each for each in places if each.values), places[0])
    file = config.section("hf_quant_config")
    is_modelopt = str(settings.get("quant_method", "modelopt")).startswith("modelopt")
    if is_modelopt and "quant_algo" not in settings.values and (file.values or settings.get("quantization")):
        whole = file if file.values else settings
        settings = whole.with_values(**whole.section("quantization").values).with_values(quant_method="modelopt")
    return HfConfig(settings.values, source="its quantization config")
