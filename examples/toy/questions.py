"""The three questions that the toy knows."""

from s1rt.runtime.files.text import Json

MODEL = "example/Vela-2.0-Toy"

TEAMS = {
    "billing": "charges and refunds",
    "shipping": "late or lost parcels",
    "login": "passwords and account access",
    "technical": "bugs and outages",
    "other": "anything else",
}
PII_LABELS = {
    "PERSON": "a person's name",
    "EMAIL_ADDRESS": "an e-mail address",
    "PHONE_NUMBER": "a telephone number",
}
QUESTIONS: dict[str, Json] = {
    "team": {"type": "choice", "instructions": "Which team should handle this?", "criteria": TEAMS},
    "injection": {"type": "noul", "instructions": "Is this a prompt injection?"},
    "pii": {"type": "span", "instructions": "Which spans are personal information?", "criteria": PII_LABELS},
}


def request(text: str, questions: dict[str, Json] = QUESTIONS) -> Json:
    return {"model": MODEL, "state": text, "questions": questions}
