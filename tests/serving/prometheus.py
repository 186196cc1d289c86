"""A real Prometheus, scraping one target on loopback."""

import contextlib
import json
import subprocess
import urllib.parse
import urllib.request

from tests.serving.server import free_port, until


@contextlib.contextmanager
def scraping(target_port, folder):
    """Yields a function that runs a query."""
    port, config = free_port(), folder / "prometheus.yml"
    job = {"job_name": "vllm", "static_configs": [{"targets": [f"127.0.0.1:{target_port}"]}]}
    config.write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}))

    def query(expression):
        url = f"http://127.0.0.1:{port}/api/v1/query?query={urllib.parse.quote(expression)}"
        with urllib.request.urlopen(url, timeout=30) as response:
            return json.load(response)["data"]["result"]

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
