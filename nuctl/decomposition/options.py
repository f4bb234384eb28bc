"""The resolved options of a fit, as runs store them. A preset is expanded here and nowhere else."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field, create_model, model_validator

from nuctl.errors import InputError
from nuctl.formats.settings import Settings, validate_settings
from nuctl.options import Option, get_options
from nuctl.options.fit import DEFAULT_DRAW_COUNT, DEFAULT_TOY_COUNT, SolverOptions

PAPER_PRESET = {
    "profile": False,
    "pearson": True,
    "rate_priors": False,
    "throw_priors": False,
    "changing_systematics": False,
    "exact_covariance": False,
    "small_batches": True,
}
# The keys that the setting 'options' of every run, bands and tuning file has. To rename a field, change only
# the value. A later option needs no entry: it is stored under its name, and older files get its default.
FIELD_BY_STORED_KEY = {
    "method": "method",
    "preset": "preset",
    "profile": "profile",
    "group_by": "group_by",
    "groups": "groups",
    "pearson": "pearson",
    "rate_priors": "rate_priors",
    "throw_priors": "throw_priors",
    "changing_systematics": "changing_systematics",
    "exact_covariance": "exact_covariance",
    "small_batches": "small_batches",
}


def _build_field(option: Option) -> tuple[Any, Any]:
    """Return the pydantic type and field of `option`, with its fallback in place of None."""
    minimum, maximum = option.limits or (None, None)
    if option.fallback is None:
        return option.annotation, Field(option.default, ge=minimum, le=maximum)
    return option.flag_type, Field(option.fallback, ge=minimum, le=maximum)


def _build_settings_class(model: Any) -> Any:
    """Return a `Settings` class with one field for each option of `model`."""
    fields: dict[str, Any] = {name: _build_field(option) for name, option in get_options(model).items()}
    return create_model(model.__name__, __base__=Settings, **fields)


_SolverSettings: Any = _build_settings_class(SolverOptions)


class ResolvedFitOptions(_SolverSettings):
    """One field for each of `SolverOptions`, and the following, which only a preset sets."""

    pearson: bool = False  # use Pearson's χ² instead of the Poisson deviance
    rate_priors: bool = True  # the priors include their rate uncertainty
    throw_priors: bool = True  # the means of the priors fluctuate in the toys
    changing_systematics: bool = True  # include the time-dependent systematics
    exact_covariance: bool = True  # the toys estimate only the nonlinear part of the covariance
    small_batches: bool = False  # the paper's training: 2000 epochs of 4 samples a batch, from Eq. 10

    @model_validator(mode="before")
    @classmethod
    def _expand_preset(cls, values: Any) -> Any:
        """Add the values of the paper's preset for the fields that are not given."""
        is_paper = isinstance(values, dict) and values.get("preset") == "paper"
        return PAPER_PRESET | values if is_paper else values

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        """Raise ValueError if `preset`, `method` and `profile` contradict each other."""
        if self.small_batches and (self.profile or self.method == "mcmc"):
            raise ValueError(
                '`preset="paper"` fits no systematics, so it excludes `profile=True` and `method="mcmc"`'
            )
        if self.method == "mcmc" and not self.profile:
            raise ValueError('`method="mcmc"` samples the systematics, so it excludes `profile=False`')
        return self

    @classmethod
    def from_keywords(cls, **keywords: Any) -> Self:
        """Resolve the keywords of `SolverOptions`, of which None selects the default."""
        if keywords.get("groups") and not keywords.get("group_by"):
            raise InputError(f"`groups={keywords['groups']}` requires `group_by`")
        return cls(**{name: value for name, value in keywords.items() if value is not None})

    def serialize(self) -> dict[str, Any]:
        """Return the options under the keys that files store."""
        values = self.model_dump()
        return {key: values.pop(field_name) for key, field_name in FIELD_BY_STORED_KEY.items()} | values

    @classmethod
    def deserialize(cls, stored: Any, source: Path | str) -> Self:
        """Invert `serialize`. Raise InputError if a key of `FIELD_BY_STORED_KEY` is missing."""
        stored = stored if isinstance(stored, dict) else {}
        if missing_keys := FIELD_BY_STORED_KEY.keys() - stored.keys():
            raise InputError(f"{source}: the setting 'options.{min(missing_keys)}' is missing")
        values = {FIELD_BY_STORED_KEY.get(key, key): value for key, value in stored.items()}
        return validate_settings(values, cls, source=source)

    @property
    def label(self) -> str:
        """The method, and how it differs from the default, for tables and figures."""
        if self.small_batches:
            return f"{self.method}, paper preset"
        return self.method if self.profile else f"{self.method}, systematics held"

    def resolve_toy_count(self, toys: int | None) -> int:
        """Return `toys`, or if it is None the method's default number of toys or draws."""
        if toys is not None:
            return toys
        return DEFAULT_DRAW_COUNT if self.method == "mcmc" else DEFAULT_TOY_COUNT
