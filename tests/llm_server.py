"""A server on loopback that speaks both providers' streaming APIs, with scripted replies."""

import contextlib
import json
import re
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Status:
    code: int
    kind: str = "error"
    message: str = "scripted"
    should_retry: str | None = None
    param: str | None = None


@dataclass
class Events:
    """A stream as it is given, whatever the API."""

    events: list


@dataclass
class Partial:
    text: str
    ending: str
    """`cut_off`, `refused`, `broken` for a stream that just ends, `endless`, or the type of an error in the stream."""


class Together:
    """The answers to requests that go out at once, each for the request of its number.

    None is given until all the requests have come. An answer may be a function, which is then called for it.
    """

    def __init__(self, *answers):
        self.answers, self._all_here = answers, threading.Barrier(len(answers))

    def answer(self, request):
        self._all_here.wait(120)
        number = re.search(r"This is request (\d+) of", prompt_of(request))
        answer = self.answers[int(number[1]) - 1]
        return answer() if callable(answer) else answer


class _Requests(list):
    def __init__(self):
        self.paths = []


_AS = {"garbled": "broken", "garbled at the end": None}
_WHOLE = (None, "cut_off", "refused")


def prompt_of(request):
    content = request.get("messages", request.get("input"))[0]["content"]
    return content if isinstance(content, str) else "".join(block["text"] for block in content)


def _messages(text, ending):
    usage = {"input_tokens": 8, "cache_read_input_tokens": 3, "output_tokens": 1}
    yield {
        "type": "message_start",
        "message": {"id": "m", "type": "message", "role": "assistant", "content": [], "usage": usage},
    }
    yield {"type": "content_block_start", "index": 0, "content_block": {"type": "thinking", "thinking": ""}}
    yield {"type": "content_block_delta", "index": 0, "delta": {"type": "thinking_delta", "thinking": "<<<<<<< SEARCH"}}
    yield {"type": "content_block_start", "index": 1, "content_block": {"type": "text", "text": ""}}
    for part in (text[:5], text[5:]):
        yield {"type": "content_block_delta", "index": 1, "delta": {"type": "text_delta", "text": part}}
    if ending in _WHOLE:
        delta = {"stop_reason": {"cut_off": "max_tokens", "refused": "refusal"}.get(ending, "end_turn")}
        if ending == "refused":
            delta["stop_details"] = {"type": "refusal", "category": "frontier_llm", "explanation": "Not this."}
        yield {"type": "message_delta", "delta": delta, "usage": {"output_tokens": 7}}
        yield {"type": "message_stop"}
    elif "_" in ending:
        yield {"type": "error", "error": {"type": ending, "message": "scripted"}}


def _completions(text, ending):
    for part in (text[:5], text[5:]):
        yield {"choices": [{"index": 0, "delta": {"content": part}}]}
    if ending in _WHOLE:
        reason = {"cut_off": "length", "refused": "content_filter"}.get(ending, "stop")
        yield {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]}
        usage = {"prompt_tokens": 11, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 3}}
        yield {"choices": [], "usage": usage}
    elif "_" in ending:
        yield {"error": {"type": ending, "message": "scripted"}}


def _responses(text, ending):
    for part in (text[:5], text[5:]):
        yield {"type": "response.output_text.delta", "delta": part}
    if ending in _WHOLE:
        response = {"usage": {"input_tokens": 11, "output_tokens": 7, "input_tokens_details": {"cached_tokens": 3}}}
        reason = {"cut_off": "max_output_tokens", "refused": "content_filter"}.get(ending)
        response["incomplete_details"] = reason and {"reason": reason}
        yield {"type": "response.incomplete" if ending else "response.completed", "response": response}
    elif "_" in ending:
        yield {"type": "response.failed", "response": {"error": {"code": ending, "message": "scripted"}}}


@contextmanager
def scripted_server(*script):
    """Yields the server's address and the list of the requests' bodies. Each entry answers one request."""
    replies = [
        each for entry in script for each in [entry] * (len(entry.answers) if isinstance(entry, Together) else 1)
    ]
    requests = _Requests()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(request := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            requests.paths.append(self.path)
            reply = replies.pop(0) if replies else Status(400, message="the script has ended")
            reply = reply.answer(request) if isinstance(reply, Together) else reply
            if isinstance(reply, Status):
                error = {"type": "error", "error": {"type": reply.kind, "message": reply.message, "param": reply.param}}
                return self.answer(reply.code, "application/json", json.dumps(error), reply.should_retry)
            stream = {"messages": _messages, "completions": _completions, "responses": _responses}[
                self.path.partition("?")[0].split("/")[-1]
            ]
            events = (
                reply.events
                if isinstance(reply, Events)
                else stream(reply, None)
                if isinstance(reply, str)
                else stream(reply.text, _AS.get(reply.ending, reply.ending))
            )
            body = "".join(
                (f"event: {each['type']}\n" if "type" in each else "") + f"data: {json.dumps(each)}\n\n"
                for each in events
            )
            body += "event: message_delta\ndata: {no\n\n" if getattr(reply, "ending", None) in _AS else ""
            self.answer(200, "text/event-stream", body)
            with contextlib.suppress(OSError):  # the client hangs up
                while getattr(reply, "ending", None) == "endless":
                    self.wfile.write(b": keep-alive\n\n")
                    time.sleep(0.01)

        def answer(self, code, content_type, body, should_retry=None):
            self.send_response(code)
            self.send_header("Content-Type", content_type)
            self.send_header("Retry-After", "0")
            if should_retry:
                self.send_header("x-should-retry", should_retry)
            self.end_headers()
            with contextlib.suppress(OSError):  # the client has read enough
                self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()
