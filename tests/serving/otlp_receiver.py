"""Receives OTLP on loopback and prints each span as a line of JSON. It runs in vLLM's Python.

Its arguments are `grpc` or `http/protobuf`, and a port.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service


def print_spans(request):
    for scope in (each for resource in request.resource_spans for each in resource.scope_spans):
        for span in scope.spans:
            line = {
                "name": span.name,
                "trace": span.trace_id.hex(),
                "id": span.span_id.hex(),
                "parent": span.parent_span_id.hex(),
                "start_ms": span.start_time_unix_nano / 1e6,
                "ms": (span.end_time_unix_nano - span.start_time_unix_nano) / 1e6,
                "attributes": {
                    each.key: getattr(each.value, each.value.WhichOneof("value"))
                    for each in span.attributes
                },
            }
            print(json.dumps(line, default=str), flush=True)


class Grpc(service.TraceServiceServicer):
    def Export(self, request, context):
        print_spans(request)
        return messages.ExportTraceServiceResponse()


class Http(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        print_spans(messages.ExportTraceServiceRequest.FromString(body))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    protocol, port = sys.argv[1:]
    if protocol == "grpc":
        server = grpc.server(ThreadPoolExecutor(1))
        service.add_TraceServiceServicer_to_server(Grpc(), server)
        server.add_insecure_port(f"127.0.0.1:{port}")
        server.start()
        server.wait_for_termination()
    else:
        HTTPServer(("127.0.0.1", int(port)), Http).serve_forever()
