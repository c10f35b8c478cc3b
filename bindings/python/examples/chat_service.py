"""A chat service whose weights, requests and cached prefixes share one limit.

    python chat_service.py --limit 1GiB --port 8000
    curl localhost:8000 -d '{"user": "ada", "messages": [{"role": "user", "content": "Hello"}]}'
    curl localhost:8000    # where the memory is

Each request has a thread. It reserves its memory before it starts, so requests that do not fit
together wait in line, and one that is too large fails alone.
"""

import argparse
import gc
import json
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import transformers

import device_arena.torch
import device_arena.transformers

MAX_BODY_BYTES = 1 << 20


class Chat:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.pool = device_arena.Pool(options.device, options.limit, trim_after="10s")
        device_arena.torch.use(self.pool)
        with self.pool.label("weights"):
            model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
            device_arena.torch.adopt(model.to(options.device))
        self.cache = device_arena.transformers.PrefixCache(self.pool, model)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        self.tokenizing = threading.Lock()

    def reply(self, user: str, messages: list[dict[str, str]]) -> str:
        size = self.options.each
        with self.pool.child(limit=size, reserve=size, wait="2min"), self.pool.label("requests"):
            with self.tokenizing:
                inputs = self.tokenizer.apply_chat_template(
                    messages, add_generation_prompt=True, return_tensors="pt"
                )
            # With a name space each, no user can tell from a reply's speed what another has asked.
            [tokens] = self.cache.generate(
                **inputs.to(self.options.device),
                max_new_tokens=self.options.tokens,
                name_space=user,
            )
        new = tokens[inputs["input_ids"].shape[1] :]
        return self.tokenizer.decode(new, skip_special_tokens=True)


class Handler(BaseHTTPRequestHandler):
    chat: Chat

    def do_GET(self) -> None:
        self.send(HTTPStatus.OK, f"{self.chat.pool.report()}{self.chat.cache.stats()}")

    def do_POST(self) -> None:
        try:
            length = int(self.headers["Content-Length"])
            if not 0 < length <= MAX_BODY_BYTES:
                raise ValueError(f"the body must have 1 to {MAX_BODY_BYTES} bytes")
            request = json.loads(self.rfile.read(length))
            self.send(HTTPStatus.OK, self.chat.reply(request["user"], request["messages"]))
        except device_arena.OutOfMemoryError as error:  # Its turn did not come in time.
            self.send(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
        except torch.OutOfMemoryError as error:  # It needs more than a request may have.
            self.send(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, str(error))
        except (KeyError, TypeError, ValueError) as error:
            self.send(HTTPStatus.BAD_REQUEST, repr(error))

    def send(self, status: HTTPStatus, text: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.end_headers()
        self.wfile.write(f"{text}\n".encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--limit", default="1GiB", help="for all tensors and cached prefixes")
    parser.add_argument("--each", default="256MiB", help="for one request")
    parser.add_argument("--tokens", type=int, default=100, help="the longest reply")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    Handler.chat = Chat(options)
    # The pool collects garbage before a request has to wait. This makes that quick.
    gc.freeze()
    with ThreadingHTTPServer(("127.0.0.1", options.port), Handler) as server:
        print(f"http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
