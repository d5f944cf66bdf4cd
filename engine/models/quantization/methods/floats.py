"""The methods that have one floating-point scheme for all projections: FP8, FBGEMM's FP8, and gpt-oss's MXFP4."""

from tune.engine.errors import ConfigError
from tune.engine.models.quantization.methods.rules import Method, NameSet, Rule, names_in, staying_wide
from tune.engine.models.quantization.methods.scheme import FP8_BY_ROW, MXFP4, Scheme
from tune.engine.models.spec.hf_config import HfConfig


def read_fp8(config: HfConfig) -> Method:
    config.require(expert_dtype="fp8")
    for key in ("fmt", "format"):
        if config.get(key, "e4m3") not in ("e4m3", "e4m3fn", "float8_e4m3fn", "fp8"):
            raise ConfigError(f"FP8 with {key} {config.get(key)!r:.40} is not supported; supported: e4m3")
    if config.get("weight_scale_semantics") is not None:  # GPTQModel's mark on scales that divide, under the same name
        raise ConfigError("FP8 with weight_scale_semantics is not supported")
    scheme = FP8_BY_ROW
    if config.get("weight_block_size") is not None:
        rows, inputs = block_shape(config, "weight_block_size")
        scheme = Scheme(kind="fp8", bits=8, block_rows=rows, group_size=inputs)
    rules = [staying_wide(config, "modules_to_not_convert", "ignored_layers"), Rule(scheme)]
    if embeddings := names_in(config, "modules_to_convert"):
        rules.append(Rule(FP8_BY_ROW, NameSet.listed(embeddings), ("embedding",)))
    return Method("", tuple(rules))


def read_fbgemm(config: HfConfig) -> Method:
    return Method("", (staying_wide(config, "modules_to_not_convert"), Rule(FP8_BY_ROW)))


def read_mxfp4(config: HfConfig) -> Method:
    return Method("", (staying_wide(config, "modules_to_not_convert"), Rule(MXFP4, NameSet.listed(["experts"]))))


def block_shape(config: HfConfig, key: str) -> tuple[int, int]:
    """Returns the outputs and the inputs of a block that has one scale."""
    sizes = config.get(key)
    if isinstance(sizes, str):  # such as 128x128
        sizes = [int(size[:10]) if size.isdecimal() else 0 for size in sizes.split("x")]
    if not isinstance(sizes, list) or len(sizes) != 2:
        config.refuse(f"its {key} must be a list of two sizes")
    rows, inputs = (config.with_only(**{key: size}).size(key) for size in sizes)
    return rows, inputs
