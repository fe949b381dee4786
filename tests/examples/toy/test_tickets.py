import json
import re
from itertools import combinations, islice
from typing import get_args

from examples.toy.labelled import write_labelled
from examples.toy.questions import QUESTIONS, request
from examples.toy.tickets import templates, tickets
from examples.toy.values import Split
from tests.support import toy

SPLITS = get_args(Split)


def some(split, seed=0, count=1000):
    return list(islice(tickets(split, seed), count))


def values(split, label):
    return [t.text[s.start : s.end] for t in some(split) for s in t.spans if s.label == label]


def test_a_seed_decides_the_tickets():
    assert some("train", 1, 50) == some("train", 1, 50) != some("train", 2, 50)


def test_the_committed_tickets_and_questions_are_the_scripts(tmp_path):
    write_labelled(tmp_path, seed=0)
    for committed in (toy.TEST, toy.VALIDATION):
        assert (tmp_path / committed.name).read_bytes() == committed.read_bytes()
    assert json.loads(toy.QUESTIONS.read_text("utf-8")) == QUESTIONS
    ticket = json.loads((toy.DEMO / "ticket.json").read_text("utf-8"))
    assert ticket == request(ticket["state"])


def test_no_template_is_in_two_splits():
    for one, other in combinations(map(templates, SPLITS), 2):
        assert all(len(lines) >= 5 for lines in (*one.values(), *other.values()))
        assert set().union(*one.values()).isdisjoint(set().union(*other.values()))


def test_no_given_or_family_name_is_in_two_splits():
    names = [set(" ".join(values(split, "PERSON")).lower().split()) for split in SPLITS]
    for one, other in combinations(names, 2):
        assert min(len(one), len(other)) > 300 and one.isdisjoint(other)


def test_spans_cover_their_values_and_no_markup_is_left():
    for split in SPLITS:
        assert all(re.fullmatch(r"[\w.]+@[\w.]+\w", value) for value in values(split, "EMAIL_ADDRESS"))
        assert all(re.fullmatch(r"[+\d][-. ()\d]{5,}\d", value) for value in values(split, "PHONE_NUMBER"))
        assert not any(re.search(r"[<>{}|]", ticket.text) for ticket in some(split))
