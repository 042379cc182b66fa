#!/usr/bin/env python3
"""Mails a job's events.

    #STEPWIRE --notify 'python3 ~/bin/mail.py me@example.org'

It hands the mail to the node's sendmail. Where nodes have none, name the site's relay:

    #STEPWIRE --notify 'python3 ~/bin/mail.py me@example.org smtp.example.org:25'
"""

import json
import os
import shutil
import smtplib
import subprocess
import sys
from email.header import Header
from email.mime.text import MIMEText
from email.utils import formatdate, make_msgid

SECONDS = 20  # a hook is killed after 30


def message_to(address, text):
    """The job's words are encoded, so none can become a header, or a command of a mail program."""
    message = MIMEText(text + "\n", "plain", "utf-8")
    message["Subject"] = Header(text.partition("\n")[0], "utf-8", header_name="Subject")
    message["From"] = message["To"] = address
    message["Date"] = formatdate(localtime=True)
    message["Message-ID"] = make_msgid(domain=address.rpartition("@")[2])
    message["Auto-Submitted"] = "auto-generated"
    return message


def main():
    if len(sys.argv) not in (2, 3) or len(sys.argv[1].split()) != 1:
        sys.exit("usage: mail.py ADDRESS [RELAY[:PORT]]")
    address, relay = sys.argv[1], sys.argv[2:]
    message = message_to(address, json.loads(sys.stdin.buffer.read())["text"])
    sendmail = shutil.which("sendmail", path=os.environ.get("PATH", "") + ":/usr/sbin")
    try:
        if relay:
            with smtplib.SMTP(relay[0], timeout=SECONDS) as server:
                server.send_message(message, address, [address])
        elif sendmail:
            subprocess.run(
                [sendmail, "-oi", "--", address], input=message.as_bytes(), timeout=SECONDS, check=True
            )
        else:
            sys.exit("this node has no sendmail: name a relay after the address")
    except (OSError, subprocess.SubprocessError) as error:
        sys.exit(f"the mail was not sent: {error}")


if __name__ == "__main__":
    main()
