"""`stalls --pods` with the real kubectl, against a stand-in API server on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest

from tests.unit.stalls.test_command import GC_ROW, collection, hold, rows, run


def pod(name, app, containers, phase="Running", restarts=0):
    statuses = [{"name": c, "restartCount": restarts, "state": {"running": {}}} for c in containers]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "serving", "labels": {"app": app}},
        "spec": {"containers": [{"name": container} for container in containers]},
        "status": {"phase": phase, "containerStatuses": statuses},
    }


PODS = {
    each["metadata"]["name"]: each
    for each in (
        pod("vllm-0", "vllm", ["sidecar", "server"]),
        pod("vllm-1", "vllm", ["server"], restarts=1),
        pod("vllm-2", "vllm", ["server"], phase="Pending"),
        pod("locked-0", "locked", ["server"]),
    )
}
LOGS = {
    ("vllm-0", "sidecar", False): [collection(0.2)],
    # More than the ten lines that `kubectl logs -l` keeps.
    ("vllm-0", "server", False): [hold(0.25), *["GET /health 200"] * 20],
    ("vllm-1", "server", True): [hold(0.5)],
    ("vllm-1", "server", False): [],
}
RESOURCE = {"name": "pods", "singularName": "pod", "namespaced": True, "kind": "Pod", "verbs": []}
DISCOVERY = {
    "/api": {"kind": "APIVersions", "versions": ["v1"]},
    "/apis": {"kind": "APIGroupList", "apiVersion": "v1", "groups": []},
    "/api/v1": {"kind": "APIResourceList", "groupVersion": "v1", "resources": [RESOURCE]},
}


class Api(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        if url.path in DISCOVERY:
            return self.reply(DISCOVERY[url.path])
        match url.path.split("/")[3:]:
            case ["namespaces", namespace, "pods"]:
                items = [
                    each
                    for each in PODS.values()
                    if query["labelSelector"] == f"app={each['metadata']['labels']['app']}"
                    and namespace == "serving"
                ]
                return self.reply({"apiVersion": "v1", "kind": "PodList", "items": items})
            case ["namespaces", "serving", "pods", name]:
                return self.reply(PODS[name])
            case ["namespaces", "serving", "pods", name, "log"] if name != "locked-0":
                self.server.log_queries.append(query)
                lines = LOGS[name, query["container"], query.get("previous") == "true"]
                return self.reply("".join(f"2026-01-02T03:04:05.5Z {line}\n" for line in lines))
        status = {"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": 403}
        return self.reply(status | {"reason": "Forbidden", "message": "no access to logs"}, 403)

    def reply(self, body, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        server.log_queries = []
        address = f"http://127.0.0.1:{server.server_port}"
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": {"server": address}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "namespace": "serving"}}],
            "current-context": "test",
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
        monkeypatch.setenv("HOME", str(tmp_path))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("since", "sent"),
    [("30m", ("sinceSeconds", "1800")), ("2026-01-02T03:00:00Z", ("sinceTime", None))],
)
def test_every_run_of_every_container_is_read_and_kept_apart(cluster, since, sent):
    result = run("--pods", "app=vllm", "--since", since, "--json", "--allow", "handle=2")
    assert rows(result) == [("handle", "/app/a.py:1", 2, 0.75, 0.5), (*GC_ROW, 1, 0.2, 0.2)]
    assert result.exit_code == 1
    assert "vllm-2/server has not started" in result.stderr
    assert [query[sent[0]] for query in cluster.log_queries] == [sent[1] or since] * 4
    assert not any("tailLines" in query for query in cluster.log_queries)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--pods", "app=none"], "No pod matches"),
        (["--pods", "app=vllm", "--namespace", "other"], "No pod matches"),
        (["--pods=--all-namespaces"], "No pod matches"),
        (["--pods", "app=locked"], "no access to logs"),
        (["--pods", "app=vllm", "--since", "yesterday"], "yesterday"),
    ],
)
def test_a_gate_that_could_not_read_does_not_pass(cluster, arguments, message):
    result = run(*arguments, "--allow", "handle=9")
    assert result.exit_code == 2
    assert message in result.stderr


def test_without_kubectl(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "needs kubectl" in run("--pods", "app=vllm").stderr
