#!/usr/bin/env python3
"""Posts a job's events to a Slack channel.

    #STEPWIRE --notify 'python3 ~/bin/slack.py ~/.slack-webhook'

That file holds the URL of an incoming webhook. The URL is a password, and `ps` would show an argument.
"""

import html
import http.client
import json
import re
import sys
import urllib.error
import urllib.request

SECONDS = 20  # a hook is killed after 30


class NoRedirects(urllib.request.HTTPRedirectHandler):
    """One would drop the message, and look like success."""

    def redirect_request(self, *arguments):
        return None


def message(text):
    """Slack takes &, < and > as control characters, as in <!channel>, even with its markup off."""
    text = re.sub(r"@(?=channel|here|everyone|group)", "@\N{WORD JOINER}", html.escape(text, quote=False))
    return {"text": text, "mrkdwn": False, "unfurl_links": False, "unfurl_media": False}


def main():
    if len(sys.argv) != 2 or "://" in sys.argv[1]:
        sys.exit("usage: slack.py FILE, where FILE holds the webhook's URL")
    body = json.dumps(message(json.loads(sys.stdin.buffer.read())["text"])).encode()
    # What a hook says goes into the job's log, so no message here quotes the URL.
    try:
        with open(sys.argv[1], encoding="utf-8-sig") as file:
            request = urllib.request.Request(file.read().strip(), body, {"Content-Type": "application/json"})
        urllib.request.build_opener(NoRedirects).open(request, timeout=SECONDS).close()
    except urllib.error.HTTPError as error:
        sys.exit(f"Slack has answered {error.code}: check the webhook in {sys.argv[1]}")
    except OSError as error:
        sys.exit(f"nothing was sent to Slack: {error}")
    except (ValueError, http.client.HTTPException):
        sys.exit(f"nothing was sent to Slack: {sys.argv[1]} must hold a webhook's URL and nothing else")


if __name__ == "__main__":
    main()
