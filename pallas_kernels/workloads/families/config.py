"""A config's settings, read as its class in `transformers` reads them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pallas_kernels.workloads import reading

MOST_LAYERS = 10_000
_ACTIVATIONS = {
    "silu": ("silu", "swish"),
    "gelu": ("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate"),
    "exact_gelu": ("gelu", "gelu_python"),
    "quick_gelu": ("quick_gelu",),
    "relu": ("relu",),
    "relu2": ("relu2",),
}
ACTIVATION_NAMES = {name: activation for activation, names in _ACTIVATIONS.items() for name in names}
_OLDER_LAYER_TYPES = {"attention": "full_attention", "mamba": "linear_attention", "conv": "linear_attention"}


class Config:
    """A setting that the class lacks has no effect on the model, so it reads as None.

    Args:
        given: the file's settings.
        defaults: the class's settings.
        synonyms: pairs of names that the class treats as one.
    """

    def __init__(
        self, given: Mapping[str, Any], defaults: Mapping[str, Any], synonyms: Mapping[str, str] | None = None
    ) -> None:
        self.given, self._defaults, self._synonyms = given, defaults, synonyms or {}

    def with_settings(self, **settings: Any) -> "Config":
        """A copy with these values, for settings that a family fixes or derives."""
        return Config({**self.given, **settings}, {**self._defaults, **settings}, self._without(settings))

    def renaming(self, **keys: str) -> "Config":
        """Reads each of these settings from another, as a decoder's heads from `decoder_attention_heads`."""
        given = {key: x for key, x in self.given.items() if key not in keys}
        given |= {key: self.get(key) for key in keys.values()}
        return Config(given, self._defaults, self._without([*keys, *keys.values()]) | keys)

    def _without(self, keys: Collection[str]) -> dict[str, str]:
        return {a: b for a, b in self._synonyms.items() if a not in keys and b not in keys}

    def with_defaults(self, **defaults: Any) -> "Config":
        """A copy that also reads these settings, which the model uses though its class lacks them."""
        return Config(self.given, {**defaults, **self._defaults}, self._synonyms)

    def section(self, key: str, **defaults: Any) -> "Config":
        if not isinstance(given := self.given.get(key) or {}, dict):
            raise ValueError(f"{key} must be an object, got {given!r:.40}.")
        return Config(given, defaults)

    def name(self, *keys: str) -> str:
        """The first of `keys` that the class has, as the file spells it."""
        for key in keys:
            pairs = [pair for pair in self._synonyms.items() if key in pair]
            names = sorted({key}.union(*pairs), key=lambda name: (name in self._defaults, name))
            if names[-1] in self._defaults:
                return next((name for name in names if name in self.given), names[-1])
        return keys[0]

    def get(self, *keys: str) -> Any:
        name = self.name(*keys)
        is_known = name in self._defaults or any(name in pair for pair in self._synonyms.items())
        return self.given.get(name, self._defaults.get(name)) if is_known else None

    def size(self, *keys: str, least: int = 1) -> int:
        return reading.size(self.get(*keys), self.name(*keys), least)

    def optional(self, *keys: str) -> int | None:
        """A size, where null or 0 says that the model has no such part."""
        return None if self.get(*keys) is None else self.size(*keys, least=0) or None

    def flag(self, *keys: str) -> bool:
        return self.get(*keys) is not None and reading.flag(self.get(*keys), self.name(*keys))

    def listed(self, key: str) -> tuple[int, ...]:
        return reading.sizes([] if self.get(key) is None else self.get(key), self.name(key), least=0)

    def layers(self, key: str = "num_hidden_layers") -> range:
        if (count := self.size(key)) > MOST_LAYERS:
            raise ValueError(f"it has {count} layers, and the most that can be read is {MOST_LAYERS}.")
        return range(count)

    def layer_types(
        self, usual: Sequence[str], known: Collection[str], key: str = "layer_types"
    ) -> list[str]:
        """One for each layer, from `key` if that is set."""
        listed = usual if self.get(key) is None else self.get(key)
        if not isinstance(listed, list | tuple) or len(listed) != len(usual):
            raise ValueError(f"{self.name(key)} must list its {len(usual)} layers, got {listed!r:.60}.")
        kinds = [_OLDER_LAYER_TYPES.get(str(kind), str(kind)) for kind in listed]
        if unknown := [kind for kind in kinds if kind not in known]:
            raise ValueError(f"{self.name(key)} has {unknown[0]!r:.40}, which is none of {', '.join(known)}.")
        return kinds

    def activation(self) -> str:
        keys = ("hidden_activation", "hidden_act", "mlp_hidden_act", "activation_function", "activation")
        spelled = str(self.get(*keys)).strip().lower()
        if spelled in ACTIVATION_NAMES:
            return ACTIVATION_NAMES[spelled]
        known = ", ".join(ACTIVATION_NAMES)
        raise ValueError(f"{self.name(*keys)} must be one of {known}, got {self.get(*keys)!r:.40}.")

    def require(self, **settings: Any) -> None:
        """Refuses other values, also of a setting that only a model's code outside `transformers` reads."""
        for key, value in settings.items():
            if self.given.get(key) not in (None, value):
                read = f"only {value!r:.40} is read" if value or value is False else "that is not read"
                raise UnknownModelError(f"its {key} is {self.given[key]!r:.40}, and {read}.")

    def is_built_as(self, *words: str) -> bool:
        """Whether one of the classes in `architectures` has one of these in its name."""
        return any(word in str(self.given.get("architectures") or "") for word in words)


class UnknownModelError(ValueError):
    """The file may be sound, but its shapes would have to be guessed."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"{reason} Call pk.tune or pk.preflight on the model itself, or list its calls in a workload "
            "file (docs/models.md)."
        )
