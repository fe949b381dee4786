"""Reads a LoRA adapter as PEFT would load it, and merges it in FP32."""

import math
import re
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from torch import Tensor

from s1rt.export.backbones.qwen35.config import Size
from s1rt.export.checkpoint.locate import ADAPTER_CONFIG, Location
from s1rt.export.checkpoint.tensors import Shape, Stored, Weight, require_exactly, tensors_in
from s1rt.runtime.errors import CheckpointError
from s1rt.runtime.files.digests import digest_of
from s1rt.runtime.files.text import read_settings

if TYPE_CHECKING:
    import peft

ADAPTER_WEIGHTS = "adapter_model.safetensors"
OUTPUT_MATRIX = "lm_head.weight"

Naming = Mapping[str, str]
"""How one model class names its modules: from its prefixes to the checkpoint's."""

_PEFT = "base_model.model."
_MERGE_FIRST = "Use a plain LoRA, or merge this one with PEFT's merge_and_unload and compile the result."
_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "lora_dropout", "megatron_core"),
    *("peft_version", "qalora_group_size", "revision", "runtime_config", "task_type", "eva_config"),
    "fan_in_fan_out",  # PEFT ignores it on every kind of layer that Qwen3.5 has
    *("bias", "ensure_weight_tying"),  # what they train is among the saved tensors
}
_HARMLESS_VALUES = {"init_lora_weights": (True, "gaussian", "orthogonal", "eva")}
"""The other initialisations rewrite the base weights."""


@dataclass(frozen=True)
class LoraConfig:
    """The options that s1rt implements, with PEFT's names and defaults."""

    peft_type: Literal["LORA"]
    target_modules: str | list[str]
    r: Size = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Size] | None = None
    alpha_pattern: dict[str, float] | None = None
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: str | list[str] | None = None
    modules_to_save: list[str] | None = None

    def for_peft(self) -> "peft.LoraConfig":
        import peft  # takes seconds, and most checkpoints have no adapter

        return peft.LoraConfig(**{name: value for name, value in asdict(self).items() if value is not None})

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        from peft.utils.other import get_pattern_key

        ranks, alphas = self.rank_pattern or {}, self.alpha_pattern or {}
        rank = ranks.get(get_pattern_key(list(ranks), module), self.r)
        alpha = alphas.get(get_pattern_key(list(alphas), module), self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)


@dataclass(frozen=True)
class Update:
    """What an adapter adds to one module's weight: scale * B @ A, transposed for an embedding table."""

    module: str
    """As the adapter names it."""
    a: Stored
    b: Stored
    scale: float
    is_table: bool


@dataclass(eq=False)
class Merged(Weight):
    """A weight with its update added. Rounding comes after, once, and only for the engines."""

    base: Weight
    update: Update

    def __post_init__(self) -> None:
        self.shape, self.is_bf16 = self.base.shape, False

    @cached_property
    def digest(self) -> str:
        return digest_of(self.base.digest, self.update.a.digest, self.update.b.digest, self.update.scale)

    def slabs(self) -> Iterator[Tensor]:
        a, b = self.update.a.read().flatten(1), self.update.b.read().flatten(1)
        left, right = (a.T, b.T) if self.update.is_table else (b, a)
        start = 0
        for slab in self.base.slabs():
            rows = slab.float().flatten(1)
            yield rows.addmm(left[start : start + len(slab)], right, alpha=self.update.scale).view(slab.shape)
            start += len(slab)


@dataclass(frozen=True)
class Adapter:
    """Its mappings are by the name of the checkpoint's tensor."""

    location: Location
    config: LoraConfig
    naming: Naming
    updates: Mapping[str, Update] = field(default_factory=dict)
    replacements: Mapping[str, Stored] = field(default_factory=dict)
    """Whole tensors that it saved: `modules_to_save`, biases, and the tables that it adapts."""

    def apply(self, base: Mapping[str, Weight]) -> dict[str, Weight]:
        """Return the adapted model's weights. Tensors that `base` leaves out stay out."""
        weights = dict(base)
        for name, saved in self.replacements.items():
            # PEFT loads an adapted layer's own weight in place, so a weight that is tied to it follows.
            in_place = ".base_layer." in saved.name
            weights |= {n: saved for n in base if n == name or (in_place and base[n] is base.get(name))}
        return weights | {n: Merged(weights[n], update) for n, update in self.updates.items() if n in base}


def read_adapter(
    location: Location, shapes: Mapping[str, Shape], namings: Sequence[Naming], tables: Collection[str]
) -> Adapter:
    """Read an adapter, and check it against the shapes of a model's tensors, which need not be at hand.

    `namings` are those of the classes that it may have been trained on. `tables` names the embeddings.
    """
    config = read_adapter_config(location)
    path = location.file(ADAPTER_WEIGHTS)
    if not path.exists():
        raise CheckpointError(
            f"{location.name} has no {ADAPTER_WEIGHTS}. Save the adapter with safe_serialization=True."
        )
    saved = tensors_in(path)
    saved_modules = {re.sub(r"\.(lora_|base_layer\.).*|\.\w+$", "", n).removeprefix(_PEFT) for n in saved}
    naming = max(
        namings,
        key=lambda each: len(saved_modules & {n.rpartition(".")[0] for n in _renamed(shapes, each)}),
    )

    expected: dict[str, Shape] = {}
    halves: dict[str, tuple[str, str, str]] = {}
    whole: dict[str, str] = {}
    is_adapted = _adapted_test(config, tables, saved)
    for own, name in _renamed(shapes, naming).items():
        module, _, leaf = own.rpartition(".")
        if leaf == "weight" and is_adapted(module, name, shapes[name]):
            a, b = _factors(module, shapes[name], config.rank_and_scale(module)[0], name in tables)
            expected |= dict([a, b])
            halves[name] = module, a[0], b[0]
        for key in (f"{_PEFT}{own}", f"{_PEFT}{module}.base_layer.{leaf}"):
            if key in saved or (key == _PEFT + own and _is_saved_whole(config, module)):
                expected[key], whole[name] = shapes[name], key
            if name in (*tables, OUTPUT_MATRIX) and key in saved and saved[key].shape[:1] != shapes[name][:1]:
                raise CheckpointError(
                    f"The adapter {location.name} resized the vocabulary, from {shapes[name][0]:,} tokens, "
                    f"in {module}. {_MERGE_FIRST}"
                )
    if not halves:
        raise CheckpointError(
            f"The target_modules of {location.folder / ADAPTER_CONFIG} match nothing in this model. "
            "Give the model that the adapter was trained on."
        )
    require_exactly(saved, expected, f"the adapter {location.name}")
    updates = {
        name: Update(module, saved[a], saved[b], config.rank_and_scale(module)[1], name in tables)
        for name, (module, a, b) in halves.items()
    }
    return Adapter(location, config, naming, updates, {name: saved[key] for name, key in whole.items()})


def read_adapter_config(location: Location) -> LoraConfig:
    path = location.file(ADAPTER_CONFIG)
    if not path.is_file():
        location.download([f"*/{ADAPTER_CONFIG}"])
        choices = sorted(found.parent.name for found in location.folder.glob(f"*/{ADAPTER_CONFIG}"))
        hint = f"Name one of its subfolders: {', '.join(choices)}." if choices else "Check the name."
        raise CheckpointError(f"{location.name} is not an adapter, since it has no {ADAPTER_CONFIG}. {hint}")
    # Any option that is switched on and that we do not know may change the arithmetic.
    refused = [
        f"{name}={reprlib.repr(value)}"
        for name, value in read_settings(path, dict[str, object]).items()
        if name not in {*_WITHOUT_EFFECT, *LoraConfig.__dataclass_fields__}
        and not (value is False or value in (None, [], {}, *_HARMLESS_VALUES.get(name, ())))
    ]
    if refused:
        raise CheckpointError(
            f"{path} sets {', '.join(refused)}, which s1rt does not implement. {_MERGE_FIRST}"
        )
    config = read_settings(path, LoraConfig)
    try:
        config.for_peft()
        patterns = (config.target_modules, config.exclude_modules, config.layers_pattern)
        for pattern in (*patterns, *(config.rank_pattern or ()), *(config.alpha_pattern or ())):
            if isinstance(pattern, str):
                re.compile(pattern)
    except (ValueError, re.error) as error:
        raise CheckpointError(f"PEFT cannot use {path}: {error}. Correct it.") from error
    return config


def _renamed(shapes: Mapping[str, Shape], naming: Naming) -> dict[str, str]:
    """Map the name that a model class gives each of its tensors to the name in the checkpoint."""
    return {
        own + name.removeprefix(stored): name
        for own, stored in naming.items()
        for name in shapes
        if name.startswith(stored)
    }


def _adapted_test(
    config: LoraConfig, tables: Collection[str], saved: Collection[str]
) -> Callable[[str, str, Shape], bool]:
    """Return a test of whether PEFT adapts a module, given its name and its weight's name and shape."""
    from peft.tuners.tuners_utils import check_target_module_exists

    options = config.for_peft()

    def is_adapted(module: str, name: str, shape: Shape) -> bool:
        if name == OUTPUT_MATRIX and f"{_PEFT}{module}.lora_A.weight" in saved:
            return True  # with ensure_weight_tying, it is adapted without being named
        if str(config.target_modules).lower() == "all-linear":
            is_linear = len(shape) == 2 and name not in tables and name != OUTPUT_MATRIX
            options.target_modules = [module] if is_linear else []
        if len(shape) < 2 or not check_target_module_exists(options, module):
            return False
        if len(shape) == 3:
            raise CheckpointError(f"s1rt does not implement LoRA on the convolution {module}. {_MERGE_FIRST}")
        return True

    return is_adapted


def _is_saved_whole(config: LoraConfig, module: str) -> bool:
    owners = [module.rsplit(".", levels)[0] for levels in range(module.count(".") + 1)]
    return any(owner.endswith(tuple(config.modules_to_save or ())) for owner in owners)


def _factors(module: str, shape: Shape, rank: int, is_table: bool) -> list[tuple[str, Shape]]:
    """Return the names and shapes of A and B."""
    prefix, (rows, *columns) = _PEFT + module, shape
    if is_table:
        return [
            (f"{prefix}.lora_embedding_A", (rank, rows)),
            (f"{prefix}.lora_embedding_B", (*columns, rank)),
        ]
    unit_kernel = [1] * (len(columns) - 1)
    return [
        (f"{prefix}.lora_A.weight", (rank, *columns)),
        (f"{prefix}.lora_B.weight", (rows, rank, *unit_kernel)),
    ]
