"""The two ways to sign in: a token in a file, or a GitHub App. Tokens stay in memory."""

import hashlib
import re
import time
from functools import cached_property
from urllib.parse import quote

from outerloop.common.errors import Refused
from outerloop.common.secrets import read_key
from outerloop.forge.github_http import DENIAL_SECONDS, Denied, Http, Reply
from outerloop.forge.github_models import Application, Installation, Token, User
from outerloop.spec.settings import App, GitHubSettings

_RENEWAL_SECONDS = 300
_APP_NEEDS = {"contents": "write", "pull_requests": "write"}


class TokenAuth:
    def __init__(self, http: Http, file: str) -> None:
        self._http = http
        self._file = file

    @property
    def who(self) -> str:
        return _fingerprint(self._http.api_url, self.git_token())

    def git_token(self) -> str:
        """Read each time, so that a replaced token takes effect in a running process."""
        token = read_key(self._file)
        if not re.fullmatch(r"[!-~]+", token):
            raise Refused(f"{self._file} is not a token. Put the token in it, alone on one line.")
        return token

    def send(self, verb: str, url: str, body: object = None, etag: str | None = None) -> Reply:
        try:
            return self._http.send(self.who, self.git_token(), verb, url, body, etag)
        except Denied as denied:
            if denied.status != 401 or denied.held:
                raise
            reason = f"GitHub rejects the token in {self._file}: it is revoked or expired. Replace it."
            raise self._http.hold(self.who, reason, DENIAL_SECONDS, revoked=True) from None

    def account(self) -> User:
        return self.send("GET", f"{self._http.api_url}/user").parse(User)


class AppAuth:
    def __init__(self, http: Http, app: App, repository: str) -> None:
        self._http = http
        self._app = app
        self._repository = repository
        self._token: Token | None = None

    @cached_property
    def who(self) -> str:
        """Each owner has an installation, with a rate limit of its own."""
        owner = self._repository.partition("/")[0]
        return _fingerprint(self._http.api_url, str(self._app.id), owner, read_key(self._app.key_file))

    def git_token(self) -> str:
        """Always a new one, so that it outlasts a long push."""
        path = f"/app/installations/{self.installation.id}/access_tokens"
        try:
            self._token = self._as_app("POST", path, {}).parse(Token)
        except Denied:
            del self.installation  # Installing the App again changes the id.
            raise
        return self._token.token

    def send(self, verb: str, url: str, body: object = None, etag: str | None = None) -> Reply:
        if self._token and self._token.expires_at.timestamp() > time.time() + _RENEWAL_SECONDS:
            try:
                return self._http.send(self.who, self._token.token, verb, url, body, etag)
            except Denied as denied:
                if denied.status != 401:  # After a 401 nothing has happened, so even a write may be repeated.
                    raise
        return self._http.send(self.who, self.git_token(), verb, url, body, etag)

    def account(self) -> User:
        login = self._as_app("GET", "/app").parse(Application).slug + "[bot]"
        return self.send("GET", f"{self._http.api_url}/users/{quote(login)}").parse(User)

    @cached_property
    def installation(self) -> Installation:
        try:
            return self._as_app("GET", f"/repos/{self._repository}/installation").parse(Installation)
        except Denied as denied:
            if denied.status != 404:
                raise
            reason = f"App {self._app.id} is not installed on {self._repository}. Install it there."
            raise Denied(reason, 404) from None

    def lacks(self) -> list[str]:
        return [name for name, level in _APP_NEEDS.items() if self.installation.permissions.get(name) != level]

    def _as_app(self, verb: str, path: str, body: object = None) -> Reply:
        try:
            return self._http.send(self.who, self._jwt(), verb, self._http.api_url + path, body)
        except Denied as denied:
            if denied.status != 401 or denied.held:
                raise
            reason = f"{denied} Check github.app.id, github.app.key_file and this machine's clock."
            raise self._http.hold(self.who, reason, DENIAL_SECONDS, revoked=True) from None

    def _jwt(self) -> str:
        from github import Auth
        from jwt import PyJWTError

        try:
            return Auth.AppAuth(self._app.id, read_key(self._app.key_file)).token
        except (PyJWTError, ValueError, TypeError, AttributeError):  # The last is PyJWT given a public key.
            raise Refused(
                f"{self._app.key_file} is not a private key. Generate one on the App's settings page."
            ) from None


def sign_in(http: Http, settings: GitHubSettings, repository: str) -> TokenAuth | AppAuth:
    if settings.app:
        return AppAuth(http, settings.app, repository)
    if settings.token_file:
        return TokenAuth(http, settings.token_file)
    raise Refused(f"{repository} is on GitHub. Set github.token_file or github.app in config.yaml.")


def _fingerprint(*parts: str) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]
