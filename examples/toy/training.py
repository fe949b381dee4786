"""Trains the network on tickets, which the runtime's own planner turns into tokens."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from random import Random

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from examples.toy.batches import batch_of, padded, tree_tokens
from examples.toy.muon import Muon
from examples.toy.network import Network
from examples.toy.questions import PII_LABELS, QUESTIONS, TEAMS, request
from examples.toy.tickets import Ticket, common_words, tickets
from s1rt.runtime.families.vela.answers import SpanScorer
from s1rt.runtime.families.vela.plan import VelaPlan
from s1rt.runtime.families.vela.planner import VelaPlanner
from s1rt.runtime.families.vela.readouts import SpanReadout
from s1rt.runtime.files.text import Json
from s1rt.scoring.arrays import Floats

_BATCH = 16
_SORTED_BATCHES = 32
"""So many batches are made at once and sorted by length, to save padding."""
_WARM_UP_STEPS = 30
_SMOOTHING = 0.03
_SPAN_WEIGHT = 10
_PADDING = -1

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stage:
    steps: int
    learning_rate: float
    decoys: bool
    """Whether tickets hold stray words of other teams' templates."""


@dataclass(frozen=True, eq=False)
class Example:
    ticket: Ticket
    plan: VelaPlan
    team: Floats
    """[options and the abstain entry]: 1 for the right one."""
    injection: Floats
    words: Floats
    """[words, labels]: 1 where a word has a label."""


def example_of(planner: VelaPlanner, ticket: Ticket, questions: dict[str, Json] = QUESTIONS) -> Example:
    plan = planner.plan(request(ticket.text, questions))
    scorer = plan.layout.scorers[-1]
    assert isinstance(scorer, SpanScorer)
    labels, (starts, ends) = list(scorer.question.entries), scorer.words.ranges.T
    words = np.zeros((len(starts), len(labels)), np.float32)
    for span in ticket.spans:
        if span.label in labels:
            words[(starts < span.end) & (ends > span.start), labels.index(span.label)] = 1
    team = np.array([name == ticket.team for name in questions["team"]["criteria"]] + [False], np.float32)
    return Example(
        ticket, plan, team, np.array([not ticket.injection, ticket.injection, 0], np.float32), words
    )


def train(network: Network, planner: VelaPlanner, stage: Stage, seed: int) -> None:
    steps = stage.steps
    matrices = [p for p in network.layers.parameters() if p.ndim == 2]
    others = [p for p in network.parameters() if not any(p is matrix for matrix in matrices)]
    muon = Muon(matrices, weight_decay=0.1)
    adam = torch.optim.AdamW(others, betas=(0.9, 0.98), weight_decay=0.02, fused=True)
    recent = []
    for step, examples in enumerate(islice(_batches(planner, seed, stage.decoys), steps), 1):
        losses = _losses(_forward(network, examples), examples)
        network.zero_grad()
        torch.autograd.backward(losses.sum())
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True)
        rate = stage.learning_rate * min(step / _WARM_UP_STEPS, 1, 1.5 * (1 - (step - 1) / steps))
        adam.param_groups[0]["lr"] = rate
        adam.step()
        muon.step(rate)
        recent.append(losses.detach())
        if step % 100 == 0 or step == steps:
            means = torch.stack(recent).mean(0).tolist()
            _log.info("Step %d of %d. Loss: team %.3f, injection %.3f, pii %.3f", step, steps, *means)
            recent.clear()


@torch.no_grad()
def predict(network: Network, examples: Sequence[Example]) -> Iterator[list[Floats]]:
    """Compute each example's logits, block by block, as a backend would."""
    for start in range(0, len(examples), _BATCH):
        some = examples[start : start + _BATCH]
        for example, team, injection, words in zip(some, *_forward(network, some), strict=True):
            pairs = words[: len(_word_targets(example))].numpy()
            spans = example.plan.layout.blocks[-1].readout.logits([pairs])
            yield [team[: len(example.team)].numpy(), injection.numpy(), spans]


def _forward(network: Network, examples: Sequence[Example]) -> list[Tensor]:
    trees = [tree for example in examples for tree in example.plan.trees]
    return network.forward(batch_of(trees, network.config.linear_conv_kernel_dim))


def _batches(planner: VelaPlanner, seed: int, decoys: bool) -> Iterator[list[Example]]:
    rng = Random(seed)
    examples = (
        example_of(planner, ticket, _varied(rng, ticket)) for ticket in tickets("train", seed, decoys)
    )
    while True:
        pool = sorted(islice(examples, _BATCH * _SORTED_BATCHES), key=lambda e: tree_tokens(e.plan.trees[0]))
        starts = range(0, len(pool), _BATCH)
        yield from (pool[start : start + _BATCH] for start in rng.sample(starts, len(starts)))


def _varied(rng: Random, ticket: Ticket) -> dict[str, Json]:
    """Now and then, ask with the entries shuffled, with some left out, or in other words."""
    questions = {name: dict(question) for name, question in QUESTIONS.items()}
    if rng.random() < 0.4:
        rivals = rng.sample([team for team in TEAMS if team != ticket.team], rng.choice((1, 2, 3, 4, 4, 4)))
        teams = rng.sample([ticket.team, *rivals], len(rivals) + 1)
        questions["team"]["criteria"] = {team: TEAMS[team] for team in teams}
    if rng.random() < 0.15:
        labels = rng.sample(list(PII_LABELS), rng.randint(1, len(PII_LABELS)))
        questions["pii"]["criteria"] = {label: PII_LABELS[label] for label in labels}
    for question in questions.values():
        if rng.random() < 0.08:
            question["instructions"] = common_words(rng, 5).capitalize() + "?"
        if "criteria" in question and rng.random() < 0.08:
            question["criteria"] = {
                name: rng.choice((None, common_words(rng, 3))) for name in question["criteria"]
            }
    return questions


def _losses(logits: Sequence[Tensor], examples: Sequence[Example]) -> Tensor:
    """Compute the loss of each question. Smoothed targets keep the logits small."""
    team, injection, words = logits
    targets = padded([_word_targets(example) for example in examples], _PADDING)
    real = targets != _PADDING
    smoothed = targets[real].clamp(_SMOOTHING / 100, 1 - _SMOOTHING)
    return torch.stack(
        [
            _option_loss(team, padded([example.team for example in examples], _PADDING)),
            _option_loss(injection, padded([example.injection for example in examples], _PADDING)),
            _SPAN_WEIGHT * F.binary_cross_entropy_with_logits(words[real], smoothed),
        ]
    )


def _option_loss(logits: Tensor, targets: Tensor) -> Tensor:
    real = targets != _PADDING
    smoothed = real * ((1 - _SMOOTHING) * targets + _SMOOTHING / real.sum(1, keepdim=True))
    return F.cross_entropy(logits.masked_fill(~real, -1e4), smoothed)


def _word_targets(example: Example) -> Floats:
    """List the targets in the order of the span head's pairs, where words may share a first token."""
    readout = example.plan.layout.blocks[-1].readout
    assert isinstance(readout, SpanReadout)
    return example.words[np.unique(readout.words, return_index=True)[1]].ravel()
