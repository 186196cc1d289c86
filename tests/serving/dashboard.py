"""The dashboard's queries, with their variables filled in as Grafana fills them."""

import json
import math
import re
import time
import urllib.parse
import urllib.request
from pathlib import Path

DEPLOY = Path(__file__).parents[2] / "deploy"
# For `scraping`. Two panels show what these record.
RULE_FILES = (DEPLOY / "alerts.yaml", DEPLOY / "fleet-rules.yaml")
DASHBOARD = json.loads((DEPLOY / "grafana-dashboard.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
VARIABLES = {v["name"]: v for v in DASHBOARD["templating"]["list"] if v["type"] == "query"}


def queries(rate_interval="1m", **chosen):
    """By title and refId. A variable that is not chosen is as the dashboard opens, such as All."""
    values = {name: _filled(each, chosen.pop(name, None)) for name, each in VARIABLES.items()}
    assert not chosen, f"the dashboard has no variables {list(chosen)}"
    values["__rate_interval"] = rate_interval
    return {
        (panel["title"], target["refId"]): re.sub(
            r"\$([a-z_]+)", lambda match: values[match[1]], target["expr"]
        )
        for panel in PANELS
        for target in panel["targets"]
    }


def _filled(variable, value):
    if (value := value or variable["current"]["value"]) == "$__all":
        return variable["allValue"]
    if variable.get("multi") or variable.get("includeAll"):
        value = re.sub(r"[\\$^*{}\[\]+?.()|]", r"\\\g<0>", value)
    return value.replace("\\", "\\\\").replace('"', '\\"')


def choices(prometheus):
    """What each variable's list offers."""
    found = {}
    for name, variable in VARIABLES.items():
        metric, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        found[name] = _get(prometheus, f"label/{label}/values", {"match[]": metric})
    return found


def empty_queries(prometheus, **chosen):
    """The titles and refIds of those that have no point to draw in the last five minutes."""
    period = {"start": (now := int(time.time())) - 300, "end": now, "step": 5}

    def has_data(expression):
        lines = _get(prometheus, "query_range", {"query": expression, **period})["result"]
        return any(math.isfinite(float(value)) for line in lines for _, value in line["values"])

    return [key for key, expression in queries(**chosen).items() if not has_data(expression)]


def empty_panels(prometheus, **chosen):
    """The titles of the panels in which no query has data.

    `prometheus` is from `scraping(ports, folder, *RULE_FILES)`. A rate needs two scrapes, and
    traffic between them.
    """
    empty = empty_queries(prometheus, **chosen)
    return [
        panel["title"]
        for panel in PANELS
        if all((panel["title"], target["refId"]) in empty for target in panel["targets"])
    ]


def _get(prometheus, path, parameters):
    url = f"{prometheus.url}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
    with urllib.request.urlopen(url, timeout=30) as response:
        return json.load(response)["data"]
