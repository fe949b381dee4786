"""Trains the toy Vela, and writes its checkpoint and its held-out tickets.

    python -m examples.toy fixtures/vela/toy fixtures/demo

It runs on one thread, so that a seed gives the same weights again on the same kind of CPU.
"""

import argparse
import logging
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import torch

from examples.toy.calibration import fit_calibration
from examples.toy.checkpoint import write_settings, write_weights
from examples.toy.labelled import held_out, write_labelled
from examples.toy.network import Network
from examples.toy.tickets import tickets
from examples.toy.training import Stage, example_of, predict, train
from examples.toy.vocabulary import train_tokenizer
from s1rt.runtime.families.registry import VELA
from s1rt.runtime.families.vela.config import CALIBRATION
from s1rt.runtime.files.text import write_json

SEED = 0
STAGES = (Stage(2200, 5e-3, decoys=False), Stage(1400, 3e-3, decoys=True))
"""The first learns the tasks. The second unlearns the words that only happen to go with one team."""

_TOKENIZER_TEXTS = 10_000


def make_toy(folder: Path, stages: Sequence[Stage] = STAGES, seed: int = SEED) -> Network:
    """Train on the training split, calibrate on the validation split, and write the checkpoint."""
    torch.manual_seed(seed)
    tokenizer = train_tokenizer(ticket.text for ticket in islice(tickets("train", seed), _TOKENIZER_TEXTS))
    config = write_settings(folder, tokenizer)
    planner = VELA.open_planner(folder, ())
    network = Network(config, planner.config, tokenizer)
    for number, stage in enumerate(stages):
        train(network, planner, stage, seed + number)
        write_weights(folder, network)
    examples = [example_of(planner, ticket) for ticket in held_out("validation", seed)]
    write_json(folder / CALIBRATION, fit_calibration(examples, list(predict(network, examples))))
    return network


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoint", type=Path, help="the folder for the model")
    parser.add_argument("labelled", type=Path, help="the folder for validation.jsonl and test.jsonl")
    parser.add_argument("--seed", type=int, default=SEED)
    arguments = parser.parse_args(argv)
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # long decays end in denormal numbers, which are slow
    write_labelled(arguments.labelled, arguments.seed)
    make_toy(arguments.checkpoint, seed=arguments.seed)


if __name__ == "__main__":
    main()
