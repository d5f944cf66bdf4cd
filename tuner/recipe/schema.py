"""What a recipe may say. The engine's sections are declared in engine/config.py."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator

from tune.engine.config import EngineConfig, ServerConfig
from tune.engine.knobs import Number, Section, Whole, knob
from tune.tuner.recipe.slo import Slo, parse_duration_s

FORMAT_VERSION = 1


class Workload(Section):
    dataset: Literal["random"] = knob("random", "random sends fresh random token ids, so that no cache helps.")
    input_len: Whole = knob(32, "Tokens in each prompt.", ge=1, le=10_000_000)
    output_len: Whole = knob(16, "Tokens in each answer; EOS is ignored.", ge=1, le=10_000_000)
    burstiness: Number = knob(
        1.0, "The shape of the Gamma gaps between arrivals: 1 is Poisson, less is burstier.", ge=0.01, le=1e6
    )

    def __str__(self) -> str:
        arrivals = "Poisson" if self.burstiness == 1 else f"Gamma (burstiness {self.burstiness:g})"
        return f"{self.input_len} random tokens in, {self.output_len} out, {arrivals} arrivals"


class SearchConfig(Section):
    space: dict[str, Annotated[list[Any], Field(min_length=1)]] = knob(
        {}, "The values to try for each knob, by dotted name. It replaces the default space."
    )


def _duration(text: str) -> str:
    parse_duration_s(text)
    return text


class Recipe(EngineConfig):
    version: Whole = knob(FORMAT_VERSION, "The version of the recipe format.", ge=1)
    name: str = knob("model", "Names the deployment and the tuned recipe. The default is the file's or model's name.")
    server: ServerConfig = Field(default_factory=ServerConfig)
    workload: Workload = Field(default_factory=Workload)
    slo: dict[str, Annotated[str, AfterValidator(_duration)]] = knob(
        {}, "The latency targets of `tune search`, such as {p99_e2e: 500ms}."
    )
    search: SearchConfig = Field(default_factory=SearchConfig)

    @field_validator("name")
    @classmethod
    def _fits_a_file_name(cls, name: str) -> str:
        if not (0 < len(name) <= 100 and name[0].isalnum() and all(c.isalnum() or c in "._-" for c in name)):
            raise ValueError("expected up to 100 letters, digits, dots, dashes and underscores")
        return name

    @property
    def engine(self) -> EngineConfig:
        return EngineConfig(**{section: getattr(self, section) for section in EngineConfig.model_fields})

    @property
    def slos(self) -> list[Slo]:
        return [Slo.parse(name, limit) for name, limit in self.slo.items()]

    def get(self, dotted: str) -> Any:
        section, name = dotted.split(".")
        return getattr(getattr(self, section), name)

    def changed(self, values: Mapping[str, object]) -> Self:
        """Returns a copy with other values for some `section.knob` names."""
        data = self.model_dump(exclude_unset=True)
        for dotted, value in values.items():
            section, name = dotted.split(".")
            data.setdefault(section, {})[name] = value
        return self.model_validate(data)


def declared_knobs(root: type[Section] = Recipe) -> dict[str, Any]:
    """Returns the pydantic field of every setting, by dotted name."""
    knobs: dict[str, Any] = {}
    for name, field in root.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            knobs |= {f"{name}.{inner}": leaf for inner, leaf in field.annotation.model_fields.items()}
        else:
            knobs[name] = field
    return knobs
