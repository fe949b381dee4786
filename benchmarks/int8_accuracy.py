"""Measures how far INT8 moves a trained model's probabilities, beside the scheme of llama.cpp's Q8_0.

    python -m benchmarks.int8_accuracy [MODEL]

Every matrix in the layers of a causal language model is replaced, in turn by s1rt's own quantiser and INT8
subgraph on ONNX Runtime, and by Q8_0's rounding of weights and rows. The next-token distributions are
compared with FP32's on Python's reference manual. Smoothing sees only an unrelated customer's message.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import onnx_ir as ir
import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

from s1rt.export.checkpoint.tensors import Weight
from s1rt.export.lowering.base import FLOAT
from s1rt.export.lowering.int8 import Int8Lowering
from s1rt.export.lowering.quantise import channel_energy, smoothing_factors
from s1rt.export.tracing.ops import floats
from s1rt.runtime.backends.ort.cpu import cpu_session
from s1rt.runtime.files.text import Json, read_json
from s1rt.scoring.arrays import Floats

Product = Callable[[Tensor], Tensor]

_SMOOTHING_TEXT = Path(__file__).parent / "workloads/signals.json"
_TOPICS = ("execmodel", "objects", "exceptions", "truth", "debugger", "import", "naming", "typesmodules")
_TOKENS = 128
"""Of each topic."""
_Q8_0_BLOCK = 32


@dataclass(eq=False)
class InMemory(Weight):
    values: Tensor
    digest = ""

    def __post_init__(self) -> None:
        self.shape, self.is_bf16 = tuple(self.values.shape), False

    def slabs(self) -> Iterator[Tensor]:
        yield self.values


def int8_product(weight: Tensor, factors: Floats) -> Product:
    """Build the subgraph that a bundle has for one matrix, and run it as a bundle would."""
    lowering = Int8Lowering({"weight": InMemory(weight)}, {"weight": factors}, lambda _, a: ir.tensor(a))
    rows = lowering.input(floats("rows", "tokens", weight.shape[1]))
    product = lowering.project(rows, ir.Value(name="weight"))
    product.type = ir.TensorType(FLOAT)
    lowering.builder.add_output(product, "product")
    session = cpu_session(Path("product.onnx"), ir.to_proto(lowering.finish()).SerializeToString())

    def multiply(rows: Tensor) -> Tensor:
        (flat,) = session.run(None, {"rows": rows.flatten(0, -2).numpy()})
        return torch.tensor(flat).view(*rows.shape[:-1], -1)

    return multiply


def as_q8_0(values: Tensor) -> Tensor:
    """Round to 8 bits, with one FP16 scale for each 32 channels. llama.cpp does so to both factors."""
    blocks = values.reshape(*values.shape[:-1], -1, _Q8_0_BLOCK)
    scales = blocks.abs().amax(-1, keepdim=True) / 127
    return ((blocks / scales.clamp(min=1e-30)).round() * scales.half().float()).flatten(-2)


def q8_0_product(weight: Tensor) -> Product:
    rounded = as_q8_0(weight)
    return lambda rows: as_q8_0(rows) @ rounded.T


def smoothing(model: nn.Module, layers: Mapping[str, nn.Linear], ids: Tensor) -> dict[str, Floats]:
    """Run a text, and choose the factors. As in a bundle, matrices that multiply the same rows share them."""
    groups: dict[Tensor, list[str]] = defaultdict(list)

    def note(name: str, _: nn.Module, inputs: tuple[Tensor]) -> None:
        groups[inputs[0]].append(name)

    hooks = [layer.register_forward_pre_hook(partial(note, name)) for name, layer in layers.items()]
    model(ids)
    for hook in hooks:
        hook.remove()
    factors: dict[str, Floats] = {}
    for rows, names in groups.items():
        matrices = (layers[name].weight.detach().numpy() for name in names)
        energy = channel_energy(rows.flatten(0, -2).numpy())
        factors |= dict.fromkeys(names, smoothing_factors(energy, matrices))
    return factors


@torch.inference_mode()
def main() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    layers = {n: m for n, m in model.base_model.named_modules() if isinstance(m, nn.Linear)}
    if any(layer.bias is not None or layer.in_features % _Q8_0_BLOCK for layer in layers.values()):
        parser.error(f"The layers must have no bias, and widths that are multiples of {_Q8_0_BLOCK}.")
    message = torch.tensor([tokenizer.encode(read_json(_SMOOTHING_TEXT, Json)["state"])])
    ids = torch.tensor([tokenizer.encode(" ".join(topics[topic].split()))[:_TOKENS] for topic in _TOPICS])

    factors = smoothing(model.base_model, layers, message)
    schemes: dict[str, Callable[[str, Tensor], Product]] = {
        "Q8_0": lambda _, weight: q8_0_product(weight),
        "s1rt INT8": lambda name, weight: int8_product(weight, factors[name]),
    }
    exact, moved = model(ids).logits.softmax(-1), {}
    table = Table("", "same top token", "mean of the largest change", "/ Q8_0", box=None)
    for scheme, product in schemes.items():
        for own, layer in layers.items():
            layer.forward = product(own, layer.weight.detach())  # type: ignore[method-assign, assignment]
        rounded = model(ids).logits.softmax(-1)
        same = (rounded.argmax(-1) == exact.argmax(-1)).float().mean()
        moved[scheme] = (rounded - exact).abs().amax(-1).mean()
        table.add_row(scheme, f"{same:.1%}", f"{moved[scheme]:.4f}", f"{moved[scheme] / moved['Q8_0']:.2f}")
    title = (
        f"{name}: {len(layers)} matrices, {ids.numel():,} distributions, smoothed on {message.numel()} tokens"
    )
    Console(width=120).print(title, table, markup=False)


if __name__ == "__main__":
    main()
