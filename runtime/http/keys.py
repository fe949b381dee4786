"""The API keys that a server accepts."""

import hmac
import ipaddress
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from s1rt.runtime.errors import RequestError, S1rtError
from s1rt.runtime.files.text import read_text


class ApiKeys:
    """Takes the keys given and those in `file`; or else s1rt's variables; or else `defaults`."""

    def __init__(self, given: Sequence[str], file: Path | None, defaults: Iterable[str | None]) -> None:
        if not given and not file:
            # S1RT_API_KEY is one key, whatever it holds.
            one, several = os.environ.get("S1RT_API_KEY"), os.environ.get("S1RT_API_KEYS")
            given = [*([] if one is None else [one]), *([] if several is None else several.split(","))]
            given = given or [key for key in dict.fromkeys(defaults) if key is not None]
        if not all(key.strip() for key in given):
            raise S1rtError(
                "An API key is blank, as it is when a secret is missing. Give the key, or else unset the "
                "option or variable that holds it, such as S1RT_API_KEY."
            )
        self._given, self._file = [os.fsencode(key.strip()) for key in given], file
        self._keys = self._read()

    @property
    def required(self) -> bool:
        return bool(self._keys)

    def require_beyond_loopback(self, host: str) -> None:
        """Refuse to serve other machines, at this IP address, without a key."""
        if not self._keys and host != "localhost" and not ipaddress.ip_address(host).is_loopback:
            raise S1rtError(
                f"Without a key, anyone who can reach {host} could use the model. "
                "Set S1RT_API_KEY or, if that is what you want, give --no-auth (on Ray, no_auth=true)."
            )

    def read_again(self) -> None:
        self._keys = self._read()

    def check(self, headers: Mapping[str, str]) -> int | None:
        """Return the place of the request's key among the keys, from 1, or raise a 401."""
        if not self._keys:
            return None
        scheme, _, given = headers.get("authorization", "").encode("latin-1").partition(b" ")
        matches = [hmac.compare_digest(given.strip(), key) for key in self._keys]
        if not any(matches) or scheme.lower() != b"bearer":
            raise RequestError(401, "Missing or invalid API key")
        return matches.index(True) + 1

    def _read(self) -> list[bytes]:
        if not self._file:
            return self._given
        lines = (line.strip() for line in read_text(self._file).splitlines())
        if not (keys := [line.encode() for line in lines if line and not line.startswith("#")]):
            raise S1rtError(f"{self._file} holds no API key. Give one on each line.")
        return self._given + keys
