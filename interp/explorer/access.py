"""The secret token that keeps the machine's other users out of the explorer.

The page is opened with `?token=...`, and all that it then asks for lies under the path `/TOKEN/`. No cookie is used,
because a browser sends a host's cookies to all of its ports, and often none from a notebook's frame.
"""

import secrets
from collections.abc import Iterable
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from werkzeug.wrappers import Request, Response

# Sending the form keeps what follows the "#" in the address, which is the tab's work.
ASKING_FOR_TOKEN = """<!doctype html>
<html lang="en">
<title>interp</title>
<form style="max-width: 32em; margin: 20vh auto; font: 16px/1.5 Helvetica, Arial, sans-serif">
  <p>This explorer needs its token, which is new at each start.
  Paste the address that it printed, and this tab goes on with its work.</p>
  <input name="token" aria-label="The printed address" size="48" autocomplete="off" autofocus> <button>Open</button>
</form>
</html>
"""


class TokenGate:
    """A WSGI application that passes on only the requests that carry its token, and answers all others with 403."""

    def __init__(self, guarded: WSGIApplication) -> None:
        self.token = secrets.token_hex(24)
        self._guarded = guarded

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        def start_privately(status: str, headers: list[tuple[str, str]], *error: Any) -> Any:
            # The page's address must not be passed to another site as the referrer.
            return start_response(status, [*headers, ("Referrer-Policy", "same-origin")], *error)

        request = Request(environ, populate_request=False, shallow=True)
        first_folder, _, rest = environ.get("PATH_INFO", "").removeprefix("/").partition("/")
        if rest and self._is_token(first_folder):
            return self._guarded(environ | {"PATH_INFO": f"/{rest}"}, start_privately)
        # A whole address may have been pasted into the form.
        if self._is_token(request.args.get("token", "").rpartition("token=")[2].partition("#")[0].strip()):
            return self._guarded(environ, start_privately)
        return Response(ASKING_FOR_TOKEN, 403, mimetype="text/html")(environ, start_privately)

    def _is_token(self, offered: str) -> bool:
        return secrets.compare_digest(offered.encode(errors="replace"), self.token.encode())
