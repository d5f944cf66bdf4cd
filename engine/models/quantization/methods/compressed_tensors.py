"""compressed-tensors, which llm-compressor writes: groups of targets, each with a scheme, and a list to ignore."""

from typing import cast

from tune.engine.errors import ConfigError
from tune.engine.models.quantization.methods.floats import block_shape
from tune.engine.models.quantization.methods.rules import ALL_ROLES, LINEAR_ROLES, Method, NameSet, Role, Rule, names_in
from tune.engine.models.quantization.methods.scheme import Packing, Scheme
from tune.engine.models.spec.hf_config import HfConfig
from tune.kernels.quantized.format import ScaleType

_PACKINGS: dict[str, Packing] = {
    "pack-quantized": "packed",
    "nvfp4-pack-quantized": "packed",
    "mxfp4-pack-quantized": "packed",
    "int-quantized": "plain",
    "float-quantized": "plain",
    "naive-quantized": "plain",
    "mxfp8-quantized": "plain",
}
_CLASSES: dict[str, tuple[Role, ...]] = {"Linear": LINEAR_ROLES, "Embedding": ("embedding",)}
_REGEX = "re:"


def read(config: HfConfig) -> Method:
    """As in the library, a module's own name counts before a pattern, and a pattern before its class."""
    _refuse_what_changes_the_model(config)
    groups = config.section("config_groups")
    by_target: dict[str, Scheme | None] = {}
    for group in map(groups.section, groups.values):
        scheme = _scheme(group, config) if group.get("weights") else None
        by_target |= dict.fromkeys(names_in(group, "targets"), scheme)
    rules = _rules(names_in(config, "ignore"), None)
    own_names = [target for target in by_target if not target.startswith(_REGEX) and target not in _CLASSES]
    for scheme in dict.fromkeys(by_target[name] for name in own_names):
        rules += _rules([name for name in own_names if by_target[name] == scheme], scheme)
    for target in sorted(by_target.keys() - own_names, key=lambda target: (target in _CLASSES, target)):
        rules += _rules([target], by_target[target])
    return Method("compressed-tensors", tuple(rules))


def _rules(targets: list[str], scheme: Scheme | None) -> list[Rule]:
    patterns = [target.removeprefix(_REGEX) for target in targets if target.startswith(_REGEX)]
    by_class = [Rule(scheme, roles=_CLASSES[target]) for target in targets if target in _CLASSES]
    return [Rule(scheme, NameSet.matching(patterns, whole=targets), ALL_ROLES), *by_class]


def _scheme(group: HfConfig, config: HfConfig) -> Scheme:
    weights = group.section("weights")
    weights.require(dynamic=False)
    bits = weights.size("num_bits", 8)
    number_type = str(weights.get("type", "int")).lower()
    if number_type != "int" and (number_type, bits) not in (("float", 4), ("float", 8)):
        raise ConfigError(f"weights of type {number_type:.40} with {bits} bits are not supported")
    format = str(group.get("format", config.get("format", "dense")))
    if format not in _PACKINGS:
        raise ConfigError(
            f"compressed-tensors' format {format!r:.40} is not supported; supported: {', '.join(_PACKINGS)}"
        )
    block_rows, group_size = _sharing_a_scale(weights)
    scale_type = cast(ScaleType, config.dtype)
    if format.startswith(("nv", "mx")):
        scale_type = "e4m3" if format.startswith("nv") else "e8m0"
    return Scheme(
        kind="int" if number_type == "int" else "fp8" if bits == 8 else "fp4",
        bits=bits,
        packing=_PACKINGS[format],
        group_size=group_size,
        block_rows=block_rows,
        is_symmetric=weights.flag("symmetric", True),
        has_act_order=weights.get("actorder") in (True, "group", "dynamic"),
        scale_type=scale_type,
    )


def _sharing_a_scale(weights: HfConfig) -> tuple[int, int]:
    """Returns a scheme's `block_rows` and `group_size`."""
    has_groups = weights.size("group_size", -1, least=-1) > 0
    match str(weights.get("strategy", "group" if has_groups else "channel")).lower():
        case "tensor" | "channel":
            return 1, 0
        case "group" | "tensor_group":
            return 1, weights.size("group_size")
        case "block":
            return block_shape(weights, "block_structure")
        case strategy:
            raise ConfigError(
                f"the strategy {strategy!r:.40} is not supported; supported: tensor, channel, group, block"
            )


def _refuse_what_changes_the_model(config: HfConfig) -> None:
    """Sparse weights that are stored with their zeros run as they are, and so do transforms fused into weights."""
    if (format := config.section("sparsity_config").get("format", "dense")) != "dense":
        raise ConfigError(f"the sparse format {format!r:.40} is not supported")
    if config.get("moe_sparsity_config"):
        raise ConfigError("moe_sparsity_config is not supported")
    transforms = config.section("transform_config").section("config_groups")
    for name in transforms.values:
        for use in transforms.section(name).items("apply"):
            if not isinstance(use, dict) or use.get("location") not in ("weight_input", "weight_output"):
                raise ConfigError(
                    f"the transform {name!r:.40} in transform_config rotates activations, which is not supported"
                )
