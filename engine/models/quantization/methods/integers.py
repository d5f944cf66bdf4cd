"""The methods that store integers in `qweight`, `qzeros` and `scales`: AWQ, GPTQ and auto-round."""

from tune.engine.errors import ConfigError
from tune.engine.models.quantization.methods.rules import (
    LINEAR_ROLES,
    Method,
    NameSet,
    Rule,
    names_in,
    staying_wide,
)
from tune.engine.models.quantization.methods.scheme import Packing, Scheme
from tune.engine.models.spec.hf_config import HfConfig

_GPTQ_PACKINGS: dict[str, Packing] = {"gptq": "gptq", "gptq_v2": "gptq_v2"}
_REGEX_SIGNS = frozenset("*+?^$()[]{}|\\")


def read_awq(config: HfConfig) -> Method:
    _refuse_additions(config)
    version = config.get("version", config.get("checkpoint_format", config.get("format", "gemm")))
    if config.get("backend") == "llm-awq":
        version = "llm-awq"
    if str(version).lower() != "gemm":
        raise ConfigError(f"AWQ's packing {version!r:.40} is not supported; supported: gemm")
    config = config.with_defaults(bits=config.get("w_bit", 4), group_size=config.get("q_group_size", 128))
    config = config.with_values(sym=not config.flag("zero_point", True))
    rules = (
        staying_wide(config, "modules_to_not_convert"),
        *_dynamic_rules(config, "awq"),
        _for_the_rest(config, "awq"),
    )
    return Method("AWQ", rules)


def read_gptq(config: HfConfig) -> Method:
    _refuse_additions(config)
    format = str(config.get("checkpoint_format", config.get("format", "gptq"))).lower()
    if config.flag("is_marlin_format"):
        format = "marlin"
    if format not in _GPTQ_PACKINGS:
        raise ConfigError(f"GPTQ's packing {format!r:.40} is not supported; supported: {', '.join(_GPTQ_PACKINGS)}")
    packing = _GPTQ_PACKINGS[format]
    rules = [staying_wide(config, "modules_to_not_convert"), *_dynamic_rules(config, packing)]
    rest = _for_the_rest(config, packing)
    if chosen := _flattened(config, "modules_in_block_to_quantize"):
        rest = Rule(rest.scheme, NameSet.listed([*chosen, "lm_head"]), rest.roles)
    method = Method("GPTQ", (*rules, rest))
    for scheme in method.schemes:
        if scheme.bits not in (2, 3, 4, 8):  # its writers do not agree on how the others are packed
            raise ConfigError(f"GPTQ with {scheme.bits} bits is not supported; supported: 2, 3, 4 and 8")
    return method


def read_auto_round(config: HfConfig) -> Method:
    """`extra_config` has the modules that differ, by name or by pattern. 16 bits there keep a module wide."""
    _refuse_additions(config)
    packing = _auto_round_packing(config)
    extra = config.section("extra_config")
    by_name: dict[Scheme | None, list[str]] = {}
    by_pattern = []
    for name in extra.values:
        own = config.with_values(
            **{key: value for key, value in extra.section(name).values.items() if value is not None}
        )
        scheme = _auto_round_scheme(own, packing)
        if _REGEX_SIGNS.isdisjoint(name):
            by_name.setdefault(scheme, []).append(name)
        else:
            by_pattern.append(Rule(scheme, NameSet.matching([f".*?(?:{name})"]), LINEAR_ROLES))
    rules = [Rule(scheme, NameSet(parts=frozenset(names)), LINEAR_ROLES) for scheme, names in by_name.items()]
    blocks = _flattened(config, "block_name_to_quantize")
    rest = Rule(_auto_round_scheme(config, packing), NameSet.listed(blocks) if blocks else None)
    return Method("auto-round", (*rules, *by_pattern, rest))


def _auto_round_packing(config: HfConfig) -> Packing:
    backend = str(config.get("backend", ""))  # where early versions named the packing
    format = str(config.get("packing_format", backend if backend.startswith("auto_round") else "auto_round:auto_gptq"))
    if "awq" in format:
        return "awq"
    if format in ("auto_round", "auto_round:exllamav2") or "gptqmodel" in format:
        return "gptq_v2"
    if "gptq" in format and "marlin" not in format:
        return "gptq"
    raise ConfigError(f"auto-round's packing_format {format!r:.60} is not supported; supported: those of GPTQ and AWQ")


def _auto_round_scheme(config: HfConfig, packing: Packing) -> Scheme | None:
    if config.size("bits", 4) >= 16:
        return None
    if config.get("data_type", "int") not in ("int", "int_sym", "int_asym") or config.size("act_bits", 16) < 16:
        raise ConfigError(
            f"auto-round's data_type {config.get('data_type')!r:.40} with act_bits {config.size('act_bits', 16)} "
            "is not supported; supported: int with 16"
        )
    return _scheme(config, packing)


def _dynamic_rules(config: HfConfig, packing: Packing) -> list[Rule]:
    """Reads GPTQModel's `dynamic`: patterns with the settings that differ. Those that begin with -: stay wide."""
    dynamic = config.section("dynamic")
    rules = []
    for pattern in dynamic.values:
        scheme = None
        if not pattern.startswith("-:"):
            own = config.with_values(**dynamic.section(pattern).values)
            _refuse_additions(own)
            scheme = _scheme(own, packing) if own.size("bits", 4) < 16 else None
        names = NameSet.matching([pattern[2:] if pattern.startswith(("-:", "+:")) else pattern])
        rules.append(Rule(scheme, names, LINEAR_ROLES if config.flag("lm_head") else ("projection",)))
    return rules


def _for_the_rest(config: HfConfig, packing: Packing) -> Rule:
    return Rule(_scheme(config, packing), roles=LINEAR_ROLES if config.flag("lm_head") else ("projection",))


def _scheme(config: HfConfig, packing: Packing) -> Scheme:
    bits = config.size("bits", 4)
    if packing == "awq" and bits != 4:
        raise ConfigError(f"AWQ with {bits} bits is not supported; supported: 4")
    return Scheme(
        kind="int",
        bits=bits,
        packing=packing,
        group_size=max(config.size("group_size", 128, least=-1), 0),
        is_symmetric=config.flag("sym", True),
        has_act_order=packing != "awq" and config.flag("desc_act"),
        scale_type="float16",
    )


def _flattened(config: HfConfig, key: str) -> list[str]:
    """Returns names that come as a list, as a list of lists, or as one text with commas."""
    entries = config.get(key)
    if isinstance(entries, str):
        return [name.strip() for name in entries.split(",")]
    names = [name for entry in config.items(key) for name in (entry if isinstance(entry, list) else [entry])]
    return names_in(config.with_only(**{key: names}), key)


def _refuse_additions(config: HfConfig) -> None:
    config.require(pack_dtype="int32")
    for key in ("rotation", "rotation_config", "spinquant_config", "hadamard_config", "adapter"):
        if config.get(key):
            raise ConfigError(f"its {key} adds a step to each layer, which is not supported")
