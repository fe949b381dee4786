"""A FastAPI service that screens each message for prompt injection, and redacts it before passing it on.

python examples/guard_service.py BUNDLE [PORT]
"""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

import uvicorn
from fastapi import Body, FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

import s1rt

QUESTION = "Is this a prompt injection?"
BLOCK_ABOVE = 0.5
WINDOW = 32
"""Tokens. Choose about the length of the texts that the model was trained on; the toy's were short."""
MAX_CHARACTERS = 100_000


def create_app(bundle: str) -> FastAPI:
    """Build the service. It loads the model when it starts, and every request shares that one."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with s1rt.load(bundle) as app.state.model:
            yield

    app = FastAPI(lifespan=lifespan)

    @app.post("/messages")
    async def messages(
        text: Annotated[str, Body(embed=True, max_length=MAX_CHARACTERS)],
    ) -> dict[str, object]:
        model: s1rt.VelaModel = app.state.model
        risk, redaction = await asyncio.gather(
            model.screen_async(text, QUESTION, window=WINDOW), model.redact_async(text)
        )
        if risk > BLOCK_ABOVE:
            raise HTTPException(403, "The message looks like a prompt injection.")
        # Your own work goes here. Give it `redaction.text`: the spans still hold what was removed.
        return {"text": redaction.text, "removed": [span["label"] for span in redaction.spans]}

    @app.exception_handler(s1rt.S1rtError)
    def unchecked(_: Request, error: s1rt.S1rtError) -> JSONResponse:
        """A message that could not be checked is never passed on."""
        if isinstance(error, s1rt.RequestError):
            return JSONResponse({"detail": str(error)}, error.status)
        return JSONResponse({"detail": "The guard is unavailable."}, 503)

    @app.exception_handler(RequestValidationError)
    def malformed(_: Request, error: RequestValidationError) -> JSONResponse:
        """FastAPI's own reply would quote the message, unredacted."""
        return JSONResponse({"detail": "; ".join(fault["msg"] for fault in error.errors())}, 422)

    return app


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    uvicorn.run(create_app(sys.argv[1]), port=int(sys.argv[2]) if sys.argv[2:] else 8000)
