"""A server on loopback that speaks both providers' streaming APIs, with scripted replies."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer


@dataclass
class Status:
    code: int
    kind: str = "error"
    message: str = "scripted"


@dataclass
class Partial:
    text: str
    ending: str
    """`cut_off`, or `broken` for a stream that just ends."""


def _messages(text, ending):
    usage = {"input_tokens": 11, "output_tokens": 0}
    yield {
        "type": "message_start",
        "message": {"id": "m", "type": "message", "role": "assistant", "content": [], "usage": usage},
    }
    yield {"type": "content_block_start", "index": 0, "content_block": {"type": "thinking", "thinking": ""}}
    yield {"type": "content_block_delta", "index": 0, "delta": {"type": "thinking_delta", "thinking": "<<<<<<< SEARCH"}}
    yield {"type": "content_block_start", "index": 1, "content_block": {"type": "text", "text": ""}}
    for part in (text[:5], text[5:]):
        yield {"type": "content_block_delta", "index": 1, "delta": {"type": "text_delta", "text": part}}
    if ending != "broken":
        delta = {"stop_reason": "max_tokens" if ending else "end_turn"}
        yield {"type": "message_delta", "delta": delta, "usage": {"output_tokens": 7}}
        yield {"type": "message_stop"}


def _completions(text, ending):
    for part in (text[:5], text[5:]):
        yield {"choices": [{"index": 0, "delta": {"content": part}}]}
    if ending != "broken":
        yield {"choices": [{"index": 0, "delta": {}, "finish_reason": "length" if ending else "stop"}]}
        yield {"choices": [], "usage": {"prompt_tokens": 11, "completion_tokens": 7}}


def _responses(text, ending):
    for part in (text[:5], text[5:]):
        yield {"type": "response.output_text.delta", "delta": part}
    if ending != "broken":
        response = {"usage": {"input_tokens": 11, "output_tokens": 7}}
        response["incomplete_details"] = {"reason": "max_output_tokens"} if ending else None
        yield {"type": "response.incomplete" if ending else "response.completed", "response": response}


@contextmanager
def scripted_server(*script):
    """Yields the server's address and the list of the requests' bodies. Each entry answers one request."""
    replies, requests = list(script), []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            reply = replies.pop(0) if replies else Status(400, message="the script has ended")
            if isinstance(reply, Status):
                error = {"type": "error", "error": {"type": reply.kind, "message": reply.message}}
                return self.answer(reply.code, "application/json", json.dumps(error))
            stream = {"messages": _messages, "completions": _completions, "responses": _responses}[
                self.path.split("/")[-1]
            ]
            events = stream(reply, None) if isinstance(reply, str) else stream(reply.text, reply.ending)
            body = "".join(
                (f"event: {each['type']}\n" if "type" in each else "") + f"data: {json.dumps(each)}\n\n"
                for each in events
            )
            return self.answer(200, "text/event-stream", body)

        def answer(self, code, content_type, body):
            self.send_response(code)
            self.send_header("Content-Type", content_type)
            self.send_header("Retry-After", "0")
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()
