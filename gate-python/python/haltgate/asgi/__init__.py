"""Middleware for any ASGI inference server.

    app = haltgate.asgi.Middleware(app, model="m")

It cannot count tokens, so the app spends from `haltgate.asgi.permit_of(scope)`. A grant with a
budget gets no output from an app that has charged nothing.
"""

from haltgate.asgi._exchange import permit_of
from haltgate.asgi._middleware import Middleware
from haltgate.asgi._routes import INFERENCE_ROUTES, KEYED_ROUTES, OPEN_ROUTES

__all__ = ["INFERENCE_ROUTES", "KEYED_ROUTES", "OPEN_ROUTES", "Middleware", "permit_of"]
