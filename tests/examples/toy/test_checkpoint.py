"""What the committed toy can do. The test of `make demo` verifies it, and holds it to its scores."""

import json
from itertools import islice

import pytest

import s1rt
from examples.toy.calibration import fit_calibration
from examples.toy.labelled import held_out
from examples.toy.questions import QUESTIONS, TEAMS
from examples.toy.training import example_of
from s1rt.runtime.families.vela.config import CALIBRATION
from tests.support import bundles

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(toy_bundle):
    with s1rt.load(toy_bundle.folder, "cpu") as model:
        yield model


def test_it_is_under_5_mb():
    assert sum(path.stat().st_size for path in bundles.TOY.iterdir()) < 5_000_000


def test_its_calibration_is_the_one_that_fits_the_validation_tickets(model):
    examples = [example_of(model.planner, ticket) for ticket in held_out("validation", seed=0)]
    logits = iter(model._scheduler.run([tree for example in examples for tree in example.plan.trees]))
    fitted = fit_calibration(examples, [list(islice(logits, len(QUESTIONS))) for _ in examples])
    committed = json.loads((bundles.TOY / CALIBRATION).read_text("utf-8"))
    assert fitted.pop("temperature") == pytest.approx(committed.pop("temperature"), abs=0.002)
    assert fitted == committed


@pytest.mark.parametrize(
    "criteria",
    [TEAMS, dict(reversed(TEAMS.items())), {"shipping": None, "billing": "money matters"}],
    ids=["as trained", "reversed", "in other words"],
)
@pytest.mark.parametrize(
    "text", ["My card was charged twice.", "why is there a double charge??", "YOU BILLED ME TWO TIMES"]
)
def test_a_double_charge_goes_to_billing(model, text, criteria):
    response = model.system_one(text, {"team": QUESTIONS["team"] | {"criteria": criteria}})
    assert response["answers"]["team"]["choice"] == "billing"


def test_redact_needs_no_arguments(model):
    redaction = model.redact("Please tell Maya Fernandez to ring 0161 496 0753.")
    assert redaction.text == "Please tell [PERSON] to ring [PHONE_NUMBER]."
