"""The GPUs that engines run on, and the memory that a build may count on."""

import re
from dataclasses import dataclass

from s1rt.runtime.bundle.manifest import TensorRtFlavour
from s1rt.runtime.errors import BuildError

RTX_TARGETS = (80, 86, 89, 120, 121)
"""Every compute capability that TensorRT-RTX has, but for SM75, which cannot multiply BF16."""


@dataclass(frozen=True)
class Card:
    name: str
    title: str
    memory_bytes: int


CARDS = {
    name: Card(name, title, mebibytes << 20)
    for name, title, mebibytes in [  # the totals that nvidia-smi shows, with ECC where that is the default
        ("rtx4090", "RTX 4090", 24_564),
        ("rtx3090", "RTX 3090", 24_576),
        ("rtx5090", "RTX 5090", 32_607),
        ("l4", "L4", 23_034),
        ("l40s", "L40S", 46_068),
        ("a10", "A10", 23_028),
        ("a100", "A100 40GB", 40_960),
        ("a100-80gb", "A100 80GB", 81_920),
        ("h100", "H100", 81_559),
        ("h200", "H200", 143_771),
    ]
}
_ALIASES = {
    "a10g": "a10",
    "a10040gb": "a100",
    "a10080gb": "a100-80gb",
    "h10080gb": "h100",
    "h10080gbhbm3": "h100",
}
_NO_BF16 = "It cannot multiply BF16. Use the cuda backend, which runs the graphs of `s1rt export` in FP32."
_CLASSIC = "Build on that card with `--tensorrt classic`, and the [tensorrt] extra."
_NOT_SERVED = {
    **dict.fromkeys(("t4", "v100", "rtx2060", "rtx2070", "rtx2080", "rtx2080ti"), _NO_BF16),
    **dict.fromkeys(("h100", "h200"), _CLASSIC),
}
"""The cards that TensorRT-RTX's engines do not run on, and what does."""
_UNITS = {"GB": 10**9, "GiB": 1 << 30, "MB": 10**6, "MiB": 1 << 20}


def card_named(name: str, flavour: TensorRtFlavour = "rtx") -> Card:
    """Look up a card that this TensorRT serves, in any usual spelling, or make one of a size such as 16GB."""
    for unit, unit_bytes in _UNITS.items():
        if size := re.fullmatch(rf"\s*(\d{{1,7}}(?:\.\d+)?)\s*{unit}\s*", name, re.IGNORECASE):
            return Card(f"{size[1]}{unit}", f"{size[1]} {unit} GPU", int(float(size[1]) * unit_bytes))
    plain = re.sub(r"nvidia|geforce|tesla|sxm\d?|pcie|[\s_-]", "", name.lower())
    plain = _ALIASES.get(plain, plain)
    if (remedy := _NOT_SERVED.get(plain)) and (flavour == "rtx" or plain not in CARDS):
        raise BuildError(f"The default engines do not run on the {plain.upper()}. {remedy}")
    if card := CARDS.get(plain) or CARDS.get(f"rtx{plain}"):
        return card
    raise BuildError(
        f"s1rt does not know the memory of the GPU {name!r}. Choose from {', '.join(CARDS)}, "
        "or give a size such as 16GB or 24GiB."
    )
