"""What a request carries from the front end to the scheduler, in a field that no client can set."""

import json
from collections.abc import Sequence
from typing import NamedTuple


class Stamp(NamedTuple):
    ticket: str
    #: The base model's name in the grant's scope, where the server has several for it.
    alias: str | None = None
    #: The same for all the requests that share one prompt, which is charged once.
    prompt: str | None = None
    #: All the base model's names. A pause of any holds the request.
    aliases: Sequence[str] = ()
    #: How many of the prompt's tokens have been paid for already.
    paid: int = 0

    def encode(self) -> str:
        return json.dumps(self)

    @classmethod
    def decode(cls, text: str) -> "Stamp":
        return cls(*json.loads(text))
