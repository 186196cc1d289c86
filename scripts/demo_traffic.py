"""demo.sh's client: waits for the server, sends requests, and prints some of the metrics."""

import json
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import psutil

SHOWN = ("forward_seconds_count", "forward_seconds_sum", "tokens_total", "overhead_seconds_total")


def fetch(url: str, body: object = None) -> str:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    # No proxy from the environment: the server is on loopback.
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return str(response.read().decode())


def wait_until_healthy(base: str, pid: int) -> None:
    while True:
        try:
            fetch(f"{base}/health")
            return
        except OSError:
            if not psutil.pid_exists(pid):
                sys.exit("The server ended before it was ready.")
            time.sleep(1)


def main(base: str, model: str, pid: str) -> None:
    wait_until_healthy(base, int(pid))

    def ask(number: int) -> str:
        prompt = "Explain how a transformer works. " * (1 + number % 5 * 4)
        body = {"model": model, "prompt": prompt, "max_tokens": 24 + 4 * number, "ignore_eos": True}
        return fetch(f"{base}/v1/completions", body)

    print("Sending 12 requests")
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(ask, range(12)))
    time.sleep(2)
    print("\n== Some of /metrics")
    for line in fetch(f"{base}/metrics").splitlines():
        if line.startswith(tuple(f"vllm_probe_{name}" for name in SHOWN)):
            print(line)


if __name__ == "__main__":
    main(*sys.argv[1:])
