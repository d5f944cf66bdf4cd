"""NVIDIA's ModelOpt: one algorithm for all that is not excluded, or one for each module that it lists."""

from dataclasses import replace

from tune.engine.errors import ConfigError
from tune.engine.models.quantization.methods.rules import ALL_ROLES, LINEAR_ROLES, Method, NameSet, Rule, staying_wide
from tune.engine.models.quantization.methods.scheme import FP8_BY_ROW, MXFP4, MXFP8, NVFP4, Scheme
from tune.engine.models.spec.hf_config import HfConfig

# Those that differ only in their activations share a scheme. The AWQ, SVD and SmoothQuant algorithms are not here,
# since they scale each layer's input by a `pre_quant_scale`.
_ALGORITHMS = {
    "FP8": FP8_BY_ROW,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8_BY_ROW,
    "FP8_PB_WO": Scheme(kind="fp8", bits=8, group_size=128, block_rows=128),
    "MXFP8": MXFP8,
    "W8A16": Scheme(kind="int", bits=8),
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
    "W4A8_NVFP4_FP8": replace(NVFP4, group_size=32),
    "MXFP4": MXFP4,
    "W4A16_MXFP4": MXFP4,
    "W4A8_MXFP4_FP8": MXFP4,
}


def read(config: HfConfig) -> Method:
    excluded = staying_wide(config, "exclude_modules", "ignore")
    if config.get("quant_algo") is None:
        if not (config.get("kv_cache_quant_algo") or config.get("kv_cache_scheme")):
            config.refuse("it has no quant_algo")
        return Method("ModelOpt", ())
    if config.get("quant_algo") != "MIXED_PRECISION":
        lists_exclusions = "exclude_modules" in config.values or "ignore" in config.values
        rest = Rule(_scheme(config), roles=LINEAR_ROLES if lists_exclusions else ("projection",))
        return Method("ModelOpt", (excluded, rest))
    layers = config.section("quantized_layers")
    if not layers.values:
        config.refuse("its quant_algo is MIXED_PRECISION, and it has no quantized_layers")
    by_scheme: dict[Scheme, list[str]] = {}
    for name in layers.values:
        by_scheme.setdefault(_scheme(layers.section(name)), []).append(name)
    rules = [Rule(scheme, NameSet.listed(names), ALL_ROLES) for scheme, names in by_scheme.items()]
    return Method("ModelOpt", (excluded, *rules))


def _scheme(config: HfConfig) -> Scheme:
    algorithm = str(config.get("quant_algo")).upper()
    if algorithm not in _ALGORITHMS:
        raise ConfigError(
            f"ModelOpt's quant_algo {algorithm!r:.40} is not supported; supported: {', '.join(_ALGORITHMS)}"
        )
    if config.flag("pre_quant_scale"):
        raise ConfigError("ModelOpt's pre_quant_scale is not supported")
    scheme = _ALGORITHMS[algorithm]
    if not scheme.group_size:
        return scheme
    size = config.size("group_size", scheme.group_size)
    return replace(scheme, group_size=size, block_rows=size if scheme.block_rows > 1 else 1)
