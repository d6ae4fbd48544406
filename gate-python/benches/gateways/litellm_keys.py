"""LiteLLM's `custom_auth`: a key is good while its file exists. It is cheaper than its database."""

import os
from pathlib import Path

from litellm.proxy._types import UserAPIKeyAuth


async def authenticate(request: object, api_key: str) -> UserAPIKeyAuth:
    if not api_key.isalnum() or not Path(os.environ["KEYS"], api_key).exists():
        raise PermissionError("unknown key")
    return UserAPIKeyAuth(api_key=api_key)
