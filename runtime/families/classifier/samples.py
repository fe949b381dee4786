"""The requests that a classifier is frozen and verified on. They are prose, as trained models expect."""

from s1rt.runtime.families.classifier.config import LABELS
from s1rt.runtime.families.classifier.planner import ClassifierPlanner
from s1rt.runtime.families.encoders import REPORT, TEXTS
from s1rt.runtime.files.text import Json
from s1rt.runtime.plan import Mode

_SHORT_CONTEXT = 1024
"""Up to this context length, a text that fills it is cheap enough for every verification."""


def samples(mode: Mode, planner: ClassifierPlanner) -> dict[str, Json]:
    config = planner.config
    own: Json = {LABELS: {"preset": LABELS}}
    noul: Json = {"preset": config.labels[-1], "overflow": "window"}
    if config.task == "nli":
        teams = {"billing": None, "shipping": "A parcel is late.", "films": None}
        own = {"team": {"type": "choice", "criteria": teams}}
        noul = {"type": "noul", "instructions": "Someone is unhappy.", "overflow": "window"}
    elif config.task == "tokens" or config.labels[-1] == LABELS:
        noul = {"preset": LABELS} if config.task == "tokens" else {}

    def request(text: str, questions: Json) -> Json:
        cut = {name: {"overflow": "truncate", **question} for name, question in questions.items()}
        return {"model": planner.name, "state": text, "questions": cut}

    requests = {name: request(text, own) for name, text in TEXTS.items()}
    if mode == "fast":
        return {"ticket": requests["ticket"]}
    if config.task == "nli":
        others = {
            "topics": {"type": "set", "criteria": ["money", "travel"]},
            "mood": {"type": "score", "criteria": ["They are calm.", "They are angry."]},
        }
        requests["kinds"] = request(TEXTS["mixed"], others)
        own = {"topic": {"type": "set", "criteria": ["travel"]}}  # one pair is enough for the long texts
    requests["report"] = request(REPORT * 2, own)
    if noul:
        requests["windows"] = request(REPORT, {"any": noul | {"x_window_tokens": 70}})
    if mode == "audit" or config.max_tokens <= _SHORT_CONTEXT:
        copies = config.max_tokens // len(planner.tokenizer.ids(REPORT)) + 1
        requests["longest"] = request(REPORT * copies, own)
    return requests
