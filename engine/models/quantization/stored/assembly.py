"""Finds the quantized modules among a checkpoint's tensors, and joins each one's tensors into a weight."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from tune.engine.errors import ConfigError
from tune.engine.models.quantization.methods.rules import Method, Module
from tune.engine.models.quantization.methods.scheme import Scheme
from tune.engine.models.quantization.stored import packings
from tune.engine.models.quantization.stored.module_names import matrices_of, module_of
from tune.engine.models.quantization.stored.module_tensors import ModuleTensors
from tune.engine.models.quantization.stored.stacked_experts import unstacked
from tune.engine.models.spec.model import ModelSpec
from tune.engine.models.spec.quantization import Readers
from tune.engine.models.spec.tensor_names import slices_of
from tune.kernels.quantized.weight import QuantizedWeight, Weight, dense

Parts = dict[str, Callable[[], Tensor]]  # a module's tensors, by the last parts of their names

_QUANTIZED_PART = re.compile(r"weight_\w+|qweight|qzeros|g_idx")
_CHOICE_BIAS = "e_score_correction_bias"  # it lies beside a router's matrix, and is no part of its quantization


@dataclass(frozen=True, kw_only=True)
class Assembler:
    """Turns the tensors of one checkpoint into weights. All modules are checked before the first is loaded."""

    method: Method
    model: ModelSpec

    def assemble(self, stored: Readers) -> Readers:
        weights: dict[str, Callable[[], Weight]] = {}
        modules = self._modules_in(stored)
        if not any(map(_is_quantized, modules.values())):
            raise ConfigError(
                "the checkpoint's config says that it is quantized, but none of its tensors is. "
                "If it was saved dequantized, remove quantization_config from its config.json."
            )
        for module, parts in modules.items():
            bias = parts.pop("bias", None)
            if _CHOICE_BIAS in parts:
                weights[f"{module}.{_CHOICE_BIAS}"] = parts.pop(_CHOICE_BIAS)
            is_quantized = _is_quantized(parts)
            if is_quantized:
                weights[f"{module}.weight"] = self._opener(module, parts)
            else:
                weights |= {f"{module}.{part}".strip("."): read for part, read in parts.items()}
            # AutoGPTQ gives every layer a bias. One that is not zero is left for the model to refuse.
            if bias and (not is_quantized or self._has_bias(module) or bias().float().any()):
                weights[f"{module}.bias"] = bias
        return weights

    def _modules_in(self, stored: Readers) -> dict[str, Parts]:
        """Leaves out the tensors that the model drops. Stacked experts that are quantized become a module each."""
        used = {
            name: functools.partial(_as_tensor, read) for name, read in stored.items() if slices_of(name, self.model)
        }
        modules: dict[str, Parts] = defaultdict(dict)
        for name, read in unstacked(used, self.model).items():
            module, _, part = name.rpartition(".")
            modules[module][part] = read
        return modules

    def _opener(self, module: str, parts: Parts) -> Callable[[], QuantizedWeight]:
        """Checks a module, and returns a function that opens it again. Its tensors are not held meanwhile."""
        slices = slices_of(f"{module}.weight", self.model)
        joined_rows = [each.rows for each in slices.values() if each.rows and each.runs == 1]

        def open_as(scheme: Scheme) -> QuantizedWeight:
            if not scheme.is_transposed and any(each.is_transposed for each in slices.values()):
                raise ConfigError(
                    f"{module:.200} is a Conv1D in {scheme.name}; only AWQ and GPTQ are supported for those"
                )
            return packings.read(ModuleTensors(module, parts, joined_rows), scheme).weight()

        errors = []
        for scheme in self._possible_schemes(module, next(iter(slices), "")):
            try:
                open_as(scheme)
                return functools.partial(open_as, scheme)
            except ConfigError as error:
                errors.append(error)
        raise errors[0]

    def _possible_schemes(self, module: str, weight_name: str) -> list[Scheme]:
        """Returns the config's scheme for a module. One that it expects to be wide may have any of its schemes."""
        known = module_of(weight_name, self.model) or Module((), "projection")  # such as a router
        scheme = self.method.scheme_of(known._replace(names=(module, *known.names)))
        return [scheme] if scheme else self.method.schemes

    def _has_bias(self, module: str) -> bool:
        name = next(iter(slices_of(f"{module}.bias", self.model)), "")
        matrices = matrices_of(name, self.model)
        return bool(matrices and matrices.has_bias)


def _as_tensor(read: Callable[[], Weight]) -> Tensor:
    return dense(read())


def _is_quantized(parts: Mapping[str, Callable[[], Tensor]]) -> bool:
    """A weight of single bytes counts too, since it may have lost its scales."""
    return any(map(_QUANTIZED_PART.fullmatch, parts)) or ("weight" in parts and parts["weight"]().itemsize == 1)
