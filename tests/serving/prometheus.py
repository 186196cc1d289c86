"""A real Prometheus, scraping servers on loopback."""

import contextlib
import json
import subprocess
import urllib.parse
import urllib.request

from tests.serving.server import free_port, until


@contextlib.contextmanager
def scraping(target_ports, folder, *rule_files):
    """Once a target has been scraped, yields a function that runs a query. It has the `url`."""
    port, config = free_port(), folder / "prometheus.yml"
    targets = [f"127.0.0.1:{each}" for each in target_ports]
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": list(map(str, rule_files)),
        "scrape_configs": [{"job_name": "vllm", "static_configs": [{"targets": targets}]}],
    }
    config.write_text(json.dumps(settings))

    def query(expression):
        url = f"http://127.0.0.1:{port}/api/v1/query?query={urllib.parse.quote(expression)}"
        with urllib.request.urlopen(url, timeout=30) as response:
            return json.load(response)["data"]["result"]

    query.url = f"http://127.0.0.1:{port}"

    def scraped():
        with contextlib.suppress(OSError):
            return query("up == 1")

    process = subprocess.Popen(
        [
            "prometheus",
            f"--config.file={config}",
            f"--storage.tsdb.path={folder / 'tsdb'}",
            f"--web.listen-address=127.0.0.1:{port}",
        ],
        stderr=subprocess.DEVNULL,
    )
    try:
        until(scraped, 60, "scrape")
        yield query
    finally:
        process.kill()
        process.wait()
