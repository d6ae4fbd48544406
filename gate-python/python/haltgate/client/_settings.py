"""The URL, token and TLS files, read from the environment as the command and the gates read them.

No message repeats a setting, since any of them may be a token given in the wrong place.
"""

import os
import re
import ssl
from pathlib import Path

import httpx

from haltgate.client._errors import ConfigError

DEFAULT_URL = "http://127.0.0.1:7411"
SECRET = re.compile(r"hgt?_[0-9a-fA-F]{64}")


def find_urls(given: str | None) -> list[str]:
    """One for each replica."""
    text = (_variable("HALTGATE_URL") or DEFAULT_URL) if given is None else given
    urls = [url.strip().rstrip("/") for url in text.split(",") if url.strip()]
    if not urls or not all(map(_is_plain_url, urls)):
        raise ConfigError("the URL must look like http://127.0.0.1:7411 or https://host:7411")
    return list(dict.fromkeys(urls))


def find_token(given: str | None) -> str:
    # An agent's empty key must not fall back on an operator's token.
    token = (_token_from_environment() if given is None else given).strip()
    if not (token and token.isascii() and token.isprintable()):
        raise ConfigError("the token is empty, or has characters that no token has; copy it again")
    return token


def tls_context(urls: list[str]) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if any(httpx.URL(url).scheme == "https" for url in urls):
        _load_authorities(context)
        _load_identity(context)
    return context


def _is_plain_url(text: str) -> bool:
    try:
        url = httpx.URL(text)
    except (httpx.InvalidURL, UnicodeError):
        return False
    has_address = url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) <= 0xFFFF
    return bool(has_address) and not re.search(r"[@?#\s]", text) and not SECRET.search(text)


def _token_from_environment() -> str:
    if token := _variable("HALTGATE_TOKEN"):
        return token
    if not (path := _variable("HALTGATE_TOKEN_FILE")):
        raise ConfigError("no token: give one, or set HALTGATE_TOKEN or HALTGATE_TOKEN_FILE")
    try:
        return Path(path).read_text("ascii", errors="replace")
    except OSError as error:
        cause = error.strerror
    raise ConfigError(f"cannot read the file that HALTGATE_TOKEN_FILE names: {cause}")


def _load_authorities(context: ssl.SSLContext) -> None:
    if not (path := _variable("HALTGATE_CA_FILE")):
        context.load_default_certs()
        return
    try:
        context.load_verify_locations(path)
    except OSError as error:
        raise ConfigError(f"HALTGATE_CA_FILE must name a PEM file: {error.strerror}") from None


def _load_identity(context: ssl.SSLContext) -> None:
    chain, key = _variable("HALTGATE_CERT_FILE"), _variable("HALTGATE_KEY_FILE")
    if not chain and not key:
        return
    if not chain or not key:
        raise ConfigError("mutual TLS needs both HALTGATE_CERT_FILE and HALTGATE_KEY_FILE")
    try:
        # Without a password, OpenSSL would ask the terminal for an encrypted key's.
        context.load_cert_chain(chain, key, password="")
    except OSError as error:
        raise ConfigError(
            "HALTGATE_CERT_FILE and HALTGATE_KEY_FILE must name the PEM files of a certificate "
            f"and its unencrypted key: {error.strerror}"
        ) from None


def _variable(name: str) -> str | None:
    return os.environ.get(name) or None
