"""The guide from a labelled table to a served model, on a tiny encoder."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.support.bundles import FIXTURES
from tests.support.servers import Process

pytestmark = pytest.mark.slow

WORDS = {"billing": "my card", "shipping": "the parcel", "people": "Nora Lind"}


def test_the_script_trains_a_model_that_beats_the_one_in_use_and_serves_it(tiny_encoder, tmp_path):
    rows = [f"{words} {n} was late;{label}" for label, words in WORDS.items() for n in range(60)]
    (tmp_path / "t.csv").write_text("\n".join(["Text;Team", *rows, ";billing"]))
    (base, _), (_, in_use) = tiny_encoder("distilbert"), tiny_encoder("bert-nli")
    command = [FIXTURES.parent / "examples/labels_to_service.sh", "t.csv", "work", in_use.folder]
    command += "--label", "team", "--base", base, "--epochs", "8", "--rate", "3e-3"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with Process(
        command, tmp_path / "log", cwd=tmp_path, env=os.environ | {"PATH": path, "PORT": "0"}
    ) as server:
        server.wait_until_ready()
        body = {"state": "the parcel 777 was late", "questions": {"team": {"preset": "labels"}}}
        assert (
            server.client.post("/v1/systemone", json=body).json()["answers"]["team"]["choice"] == "shipping"
        )
    assert float(re.search(r"Accuracy in transformers.*: (\S+)", server.log)[1]) > 0.9
    assert (tmp_path / "work/comparison/report.html").exists()
