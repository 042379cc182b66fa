"""Reading a report without a browser."""

import html
import json
import re


def text_of(markup):
    return html.unescape(re.sub(r"(?s)<(script|style)>.*?</\1>|<[^>]*>", "", markup))


def section(page, heading):
    return page.partition(f"<h2>{heading}</h2>")[2].partition("</section>")[0]


def plots(page):
    found = re.findall(r'data-plot="([^"]*)"[^>]*><figcaption><h3>([^<]*)', page)
    return {title: json.loads(html.unescape(data))["lines"] for data, title in found}


def lanes(page):
    return re.findall(r"<div[^>]*>([^<]+)</div><svg", section(page, "Timeline"))
