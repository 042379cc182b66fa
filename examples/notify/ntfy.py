#!/usr/bin/env python3
"""Pushes a job's events to a phone, through ntfy.

    #STEPWIRE --notify 'python3 ~/bin/ntfy.py ~/.ntfy-topic'

That file holds the topic's URL, as in https://ntfy.sh/a-name-nobody-can-guess, and on a second line an access
token if the server wants one. Both are passwords, and `ps` would show an argument.
"""

import http.client
import json
import sys
import urllib.error
import urllib.request

SECONDS = 20  # a hook is killed after 30
USUAL, HIGH = 3, 4


class NoRedirects(urllib.request.HTTPRedirectHandler):
    """One would drop the message, and hand the token on."""

    def redirect_request(self, *arguments):
        return None


def request_for(event, url, token=None):
    """As JSON to the server's root, so that none of the job's words stands in a header."""
    server, _, topic = url.rstrip("/").rpartition("/")
    title, _, rest = event["text"].partition("\n")
    is_well = (event["event"], event["state"]) == ("end", "COMPLETED")
    message = {
        "topic": topic,
        "title": title,
        "message": rest or title,
        "priority": USUAL if is_well else HIGH,
    }
    headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {token}"} if token else {})}
    return urllib.request.Request(server + "/", json.dumps(message, ensure_ascii=False).encode(), headers)


def main():
    if len(sys.argv) != 2 or "://" in sys.argv[1]:
        sys.exit("usage: ntfy.py FILE, where FILE holds the topic's URL")
    event = json.loads(sys.stdin.buffer.read())
    # What a hook says goes into the job's log, so no message here quotes the file.
    try:
        with open(sys.argv[1], encoding="utf-8-sig") as file:
            request = request_for(event, *file.read().split())
        urllib.request.build_opener(NoRedirects).open(request, timeout=SECONDS).close()
    except urllib.error.HTTPError as error:
        sys.exit(f"ntfy has answered {error.code}: check the topic and the token in {sys.argv[1]}")
    except OSError as error:
        sys.exit(f"nothing was sent to ntfy: {error}")
    except (TypeError, ValueError, http.client.HTTPException):
        sys.exit(f"nothing was sent to ntfy: {sys.argv[1]} must hold a topic's URL, and at most a token")


if __name__ == "__main__":
    main()
