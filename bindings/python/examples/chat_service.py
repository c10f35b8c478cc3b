"""A chat service whose weights, requests and cached prefixes share one limit.

    pip install fastapi uvicorn
    python chat_service.py --limit 1GiB --port 8000
    curl -N localhost:8000/chat \\
        --json '{"user": "ada", "messages": [{"role": "user", "content": "Hello"}]}'
    curl localhost:8000/metrics

Each request reserves its memory before it starts, so requests that do not fit together wait in
line, and one that is too large fails alone. A client that leaves gives up its place in line at
once, and its room after the model's current step.
"""

import argparse
import asyncio
import gc
import socket
import threading
from collections import Counter
from collections.abc import AsyncIterator
from typing import Literal

import torch
import transformers
import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import PlainTextResponse, StreamingResponse
from pydantic import BaseModel, Field

import device_arena.torch
import device_arena.transformers


class Message(BaseModel):
    role: Literal["system", "user", "assistant"]
    # The tokenizer works outside the limit, so the text is bounded.
    content: str = Field(max_length=30_000)


class Question(BaseModel):
    user: str = Field(pattern=r"^[\w.@-]{1,64}$")
    messages: list[Message] = Field(min_length=1, max_length=30)
    max_tokens: int = Field(100, ge=1, le=1000)


class Chat:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.pool = device_arena.Pool(options.device, options.limit, trim_after="10s")
        device_arena.torch.use(self.pool)
        with self.pool.label("weights"):
            self.model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
            device_arena.torch.adopt(self.model.to(options.device))
        self.cache = device_arena.transformers.enable_prefix_cache(self.model)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        self.tokenizing = threading.Lock()
        self.requests = Counter[str]()

    async def reply(self, question: Question) -> AsyncIterator[str]:
        size, has_left = self.options.each, threading.Event()
        self.requests["waiting"] += 1
        try:
            admission = self.pool.child_async(limit=size, reserve=size)
            request = await asyncio.wait_for(admission, self.options.wait)
        finally:
            self.requests["waiting"] -= 1

        streamer = transformers.AsyncTextIteratorStreamer(
            self.tokenizer, skip_prompt=True, skip_special_tokens=True
        )
        # The reservation lasts past this block, until the wrapped call has returned.
        with request:
            work = asyncio.get_running_loop().run_in_executor(
                None, request.wrap(self.generate), question, streamer, has_left
            )
        self.requests["running"] += 1
        work.add_done_callback(lambda _: self.requests.subtract(running=1))
        try:
            async for text in streamer:
                if text:
                    yield text
            await asyncio.shield(work)
        finally:
            self.requests["abandoned"] += not work.done()
            has_left.set()

    def generate(
        self, question: Question, streamer: transformers.TextStreamer, has_left: threading.Event
    ) -> None:
        def should_stop(ids: torch.Tensor, *_: object) -> torch.Tensor:
            return torch.full([len(ids)], has_left.is_set(), device=ids.device)

        try:
            with self.tokenizing:
                inputs = self.tokenizer.apply_chat_template(
                    [message.model_dump() for message in question.messages],
                    add_generation_prompt=True,
                    return_tensors="pt",
                )
            # With a name space each, no user can tell from a reply's speed what another has asked.
            self.model.generate(
                **inputs.to(self.options.device),
                max_new_tokens=question.max_tokens,
                streamer=streamer,
                stopping_criteria=transformers.StoppingCriteriaList([should_stop]),
                name_space=question.user,
            )
        except BaseException:
            streamer.end()
            raise

    def metrics(self) -> dict[str, int]:
        pool, cache = self.pool.stats(), self.cache.stats()
        return {
            "pool_live_bytes": pool.live_bytes,
            "pool_held_bytes": pool.held_bytes,
            "pool_available_bytes": self.pool.available(),
            "pool_refusals_total": pool.failures,
            "prefix_prompt_tokens_total": cache.prompt_tokens,
            "prefix_hit_tokens_total": cache.hit_tokens,
            "prefix_plain_calls_total": cache.plain_calls,
            "requests_waiting": self.requests["waiting"],
            "requests_running": self.requests["running"],
            "requests_abandoned_total": self.requests["abandoned"],
        }


def make_app(chat: Chat) -> FastAPI:
    app = FastAPI()

    @app.post("/chat")
    async def ask(question: Question, client: Request) -> Response:
        # The status waits for the first text. Until then, Starlette does not watch the client.
        texts = chat.reply(question)
        first = asyncio.ensure_future(anext(texts, ""))
        leaving = asyncio.ensure_future(client.receive())
        await asyncio.wait([first, leaving], return_when=asyncio.FIRST_COMPLETED)
        leaving.cancel()
        if first.cancel():
            return Response(status_code=499)
        try:
            opening = first.result()
        except asyncio.TimeoutError:
            raise HTTPException(503, "its turn did not come in time") from None
        except torch.OutOfMemoryError as error:
            raise HTTPException(413, str(error)) from None

        async def stream() -> AsyncIterator[str]:
            yield opening
            async for text in texts:
                yield text

        return StreamingResponse(stream(), media_type="text/plain")

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> str:
        return "".join(
            f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}\n{name} {value}\n"
            for name, value in chat.metrics().items()
        )

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--limit", default="1GiB", help="for all tensors and cached prefixes")
    parser.add_argument("--each", default="256MiB", help="for one request")
    parser.add_argument("--wait", type=float, default=120, help="the most seconds in line")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    chat = Chat(options)
    # If even one request does not fit beside the weights, this says so now.
    chat.pool.child(reserve=options.each)
    # The pool collects garbage before it refuses a request. This makes that quick.
    gc.freeze()
    with socket.create_server(("127.0.0.1", options.port)) as listener:
        print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        uvicorn.Server(uvicorn.Config(make_app(chat), access_log=False)).run([listener])


if __name__ == "__main__":
    main()
