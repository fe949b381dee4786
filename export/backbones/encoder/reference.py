"""An encoder as transformers runs it.

Each part runs in the model's own `forward`, which makes its masks and positions. A hook puts the given states
in the embeddings' place, and the model holds only the layers that are wanted.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import transformers
from torch import Tensor, nn

from s1rt.export.backbones.reference import Reference, Step, Tokens, to_bf16_and_back

_LAYERS = {"modernbert": "layers", "distilbert": "transformer.layer"}


class _Skipped(nn.Module):
    """Stands for a DeBERTa layer, since its encoder needs at least one."""

    def forward(self, hidden: Tensor, *_: object, **__: object) -> tuple[Tensor, None]:
        return hidden, None


class EncoderReference(Reference):
    def __init__(self, base: Any) -> None:
        """`base` is transformers' model, without a head."""
        self._base, self._type = base, base.config.model_type
        self._path = _LAYERS.get(self._type, "encoder.layer")
        self._layers = self._base.get_submodule(self._path)

    def embed(self, sequences: Sequence[Tokens], bf16: bool) -> Sequence[Tensor]:
        def embedded(sequence: Tokens) -> Tensor:
            words = self._base.get_input_embeddings()(sequence.token_ids[None])
            given = {"input_ids": None, "inputs_embeds": to_bf16_and_back(words) if bf16 else words}
            if self._type not in ("distilbert", "modernbert"):
                given["token_type_ids"] = self._embedded_types(sequence)[None]
            states: Tensor = self._base.embeddings(**given)[0]
            return states

        return [embedded(sequence) for sequence in sequences]

    def steps(self, layers: range) -> Iterator[Step]:
        yield lambda hidden, _: self._run(self._base, hidden, layers).last_hidden_state[0]

    def _embedded_types(self, sequence: Tokens) -> Tensor:
        return sequence.token_types

    def _run(self, model: nn.Module, hidden: Tensor, layers: range) -> Any:
        """Run a model from these states on, with only some of its layers."""
        own = list(self._layers[layers.start : layers.stop])
        changes: dict[str, nn.Module | None] = {self._path: nn.ModuleList(own)}
        if self._type == "modernbert" and layers.stop != len(self._layers):
            changes["final_norm"] = nn.Identity()
        if self._type == "deberta-v2":
            changes[self._path] = nn.ModuleList(own or [_Skipped()])
            changes |= {} if 0 in layers else {"encoder.conv": None}
        with contextlib.ExitStack() as undo:
            undo.enter_context(self._base.embeddings.register_forward_hook(lambda *_: hidden[None]))
            for path, module in changes.items():
                parent, _, name = path.rpartition(".")
                owner = self._base.get_submodule(parent)
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, module)
            return model(inputs_embeds=hidden[None])


@contextlib.contextmanager
def quiet_loading() -> Iterator[None]:
    """Loading draws a progress bar, and reports the unused tensors that the export has already judged."""
    logging: Any = transformers.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
