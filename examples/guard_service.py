"""A FastAPI service that guards a chat. The language model sees placeholders, and the user the values.

s1rt compile dslim/bert-base-NER -o tagger
python examples/guard_service.py tagger [--screen BUNDLE QUESTION] [--port 8000]
"""

import argparse
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from typing import Annotated, Any

import uvicorn
from fastapi import Body, FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse

import s1rt

BLOCK_ABOVE = 0.5
WINDOW = 32
"""Tokens. Choose about the length of the texts that the screening model was trained on."""
MAX_MESSAGES = 1000

Messages = list[dict[str, Any]]
LanguageModel = Callable[[Messages], AsyncIterator[str]]


async def stand_in(messages: Messages) -> AsyncIterator[str]:
    """Take the language model's place: print what it would see, and quote that back in small pieces."""
    print(f"The language model sees: {messages}", flush=True)
    reply = f"You wrote: {messages[-1].get('content')}"
    for start in range(0, len(reply), 4):
        yield reply[start : start + 4]


def create_app(
    tagger: str, screen: tuple[str, str] | None = None, language_model: LanguageModel = stand_in
) -> FastAPI:
    """Build the service. `screen` is a bundle and the yes/no question that blocks a conversation."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with ExitStack() as loaded:  # every request shares these models
            app.state.tagger = loaded.enter_context(s1rt.load(tagger))
            app.state.screener = screen and loaded.enter_context(s1rt.load(screen[0]))
            yield

    app = FastAPI(lifespan=lifespan)

    @app.post("/chat")
    async def chat(
        messages: Annotated[Messages, Body(embed=True, min_length=1, max_length=MAX_MESSAGES)],
    ) -> StreamingResponse:
        if (
            screen
            and (risk := await app.state.screener.screen_async(messages, screen[1], window=WINDOW))
            > BLOCK_ABOVE
        ):
            raise HTTPException(403, f"Message {risk.message} looks like a prompt injection.")
        redaction = await app.state.tagger.redact_async(messages, numbered=True)
        return StreamingResponse(
            redaction.restore(language_model(redaction.messages)), media_type="text/plain"
        )

    @app.exception_handler(s1rt.S1rtError)
    def unchecked(_: Request, error: s1rt.S1rtError) -> JSONResponse:
        """A conversation that could not be checked is never passed on."""
        if isinstance(error, s1rt.RequestError):
            return JSONResponse({"detail": str(error)}, error.status)
        return JSONResponse({"detail": "The guard is unavailable."}, 503)

    @app.exception_handler(RequestValidationError)
    def malformed(_: Request, error: RequestValidationError) -> JSONResponse:
        """FastAPI's own reply would quote the messages, unredacted."""
        return JSONResponse({"detail": "; ".join(fault["msg"] for fault in error.errors())}, 422)

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tagger", help="the bundle of an entity tagger, or of a Vela")
    parser.add_argument("--screen", nargs=2, metavar=("BUNDLE", "QUESTION"))
    parser.add_argument("--port", type=int, default=8000)
    given = parser.parse_args()
    uvicorn.run(create_app(given.tagger, given.screen), port=given.port)
