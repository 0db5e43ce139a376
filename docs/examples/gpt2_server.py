"""Serves GPT-2 over HTTP, split over two ranks by tensor parallelism.

    pip install fastapi transformers
    python gpt2_server.py
    curl localhost:8000/health
    curl -N localhost:8000/generate --json '{"prompt": "The moon is", "max_tokens": 20}'

The reply is a line of JSON for each token. If a rank dies, a standby that shares the weights takes
over. Only a reply that had begun is lost: it ends with an `error` line.
"""

import argparse
import contextlib
import json
import math

import uvicorn
from fastapi import FastAPI, HTTPException
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, Field

import coordinator

MODEL = "openai-community/gpt2"
LAYERS, HEAD_SIZE, CONTEXT, END_OF_TEXT = 12, 64, 1024, 50256


class Shard:
    """One rank's share of the attention heads, of the MLP's columns and of the logits."""

    def __init__(self, ctx):
        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer

        self.ctx, self.requests, self.tokens = ctx, 0, 0
        ctx.progress("fetching the model")
        self.tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        self.weights = ctx.keep(MODEL, self._load)  # Later groups get them without loading.

    def _load(self):
        from huggingface_hub import hf_hub_download
        from safetensors import safe_open

        with safe_open(hf_hub_download(MODEL, "model.safetensors"), "pt") as file:
            names, weights = file.keys(), {}
            for name in names:
                weights[name] = self._share(name, file.get_tensor(name))
                self.ctx.progress(f"loaded {len(weights)} of {len(names)} tensors")
        return weights

    def _share(self, name, tensor):
        rank, size = self.ctx.tp.rank, self.ctx.tp.size
        if "c_attn" in name:  # Queries, keys and values lie side by side; each is split by head.
            return tensor.unflatten(-1, (3, -1)).chunk(size, -1)[rank].flatten(-2)
        if "c_fc" in name:
            return tensor.chunk(size, -1)[rank].contiguous()
        if name.endswith("c_proj.weight"):
            return tensor.chunk(size)[rank]
        if name.endswith("c_proj.bias"):  # The all-reduce must count it once.
            return tensor * (rank == 0)
        return tensor

    def _next_token(self, ids, start, cache):
        import torch
        from torch.nn import functional as f

        w, tp = self.weights, self.ctx.tp

        def norm(x, name):
            return f.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"])

        def linear(x, name):
            return torch.addmm(w[f"{name}.bias"], x, w[f"{name}.weight"])

        x = w["wte.weight"][ids] + w["wpe.weight"][start : start + len(ids)]
        for layer in (f"h.{i}" for i in range(LAYERS)):
            qkv = linear(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn")
            qkv = qkv.view(len(ids), 3, -1, HEAD_SIZE).permute(1, 2, 0, 3)
            cache[layer] = torch.cat([cache[layer], qkv[1:]], 2) if start else qkv[1:]
            heads = f.scaled_dot_product_attention(qkv[0], *cache[layer], is_causal=not start)
            x += tp.all_reduce(linear(heads.transpose(0, 1).flatten(1), f"{layer}.attn.c_proj"))
            hidden = linear(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")
            x += tp.all_reduce(linear(f.gelu(hidden, approximate="tanh"), f"{layer}.mlp.c_proj"))
        logits = torch.zeros(len(w["wte.weight"]))
        rows, share = w["wte.weight"].chunk(tp.size)[tp.rank], logits.chunk(tp.size)[tp.rank]
        torch.mv(rows, norm(x[-1], "ln_f"), out=share)
        return int(tp.all_reduce(logits).argmax())  # The same bits, so the same token, everywhere.

    def generate(self, prompt, max_tokens):
        """Yields the text of each greedy token. Other requests take their turns in between."""
        ids = self.tokenizer.encode(prompt).ids
        if not 0 < len(ids) <= CONTEXT - max_tokens:
            raise ValueError(f"the prompt has {len(ids)} tokens, not 1 to {CONTEXT - max_tokens}")
        cache, start, unsent = {}, 0, []
        self._count(+1)
        try:
            for left in reversed(range(max_tokens)):
                token = self._next_token(ids, start, cache)
                start, ids, last = start + len(ids), [token], token == END_OF_TEXT or not left
                self.tokens += 1
                unsent.append(token)
                text = self.tokenizer.decode(unsent)
                if last or not text.endswith("\ufffd"):  # A character can span several tokens.
                    unsent.clear()
                    yield text
                if last:
                    return
        finally:
            self._count(-1)

    def _count(self, change):
        self.requests += change
        self.ctx.progress(f"{self.requests} requests open, {self.tokens} tokens made")


class Prompt(BaseModel):
    prompt: str = Field(max_length=20_000)
    max_tokens: int = Field(32, ge=1, lt=CONTEXT)


def create_app():
    spec = coordinator.GroupSpec(tensor_parallel=2, device="cpu")
    supervisor = coordinator.Supervisor(spec, worker=Shard, standby=1, max_restarts=math.inf)
    # With no group ready, not even a standby, a request gets its 503 at once.
    calls = supervisor.options(retries=1, wait=0, reply_from=0, recover=ValueError)

    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with supervisor:  # Returns at once, so /health answers while the model loads.
            yield

    app = FastAPI(lifespan=lifespan)

    @app.exception_handler(RequestValidationError)
    async def refuse(request, error):  # FastAPI's own echoes the input, which may not encode.
        return JSONResponse({"detail": [f"{e['loc']}: {e['msg']}" for e in error.errors()]}, 422)

    @app.get("/health")
    async def health():
        status = supervisor.status()
        standbys = [each.state for each in supervisor.standbys]
        body = {**status.to_dict(), "restarts": supervisor.restarts, "standbys": standbys}
        return JSONResponse(body, 200 if status.state == "ready" else 503)

    @app.post("/generate")
    async def generate(body: Prompt):
        try:
            stream = calls.stream("generate", body.prompt, body.max_tokens)
            first = await anext(stream)  # While a failure can still have its own status.
        except coordinator.CoordinatorError as error:
            refused = isinstance(error, coordinator.CallError) and error.errors
            raise HTTPException(422 if refused else 503, str(error).splitlines()[0]) from error
        return StreamingResponse(lines(first, stream), media_type="application/x-ndjson")

    return app


async def lines(first, stream):
    try:
        async with stream:  # A client that leaves stops the generator on both ranks.
            yield json.dumps({"text": first}) + "\n"
            async for text in stream:
                yield json.dumps({"text": text}) + "\n"
    except coordinator.CoordinatorError as error:
        yield json.dumps({"error": str(error).splitlines()[0]}) + "\n"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serve GPT-2 on two ranks.")
    parser.add_argument("--port", type=int, default=8000)
    # Each request holds a cache of its own on the ranks, so their number needs a limit.
    uvicorn.run(create_app(), port=parser.parse_args().port, limit_concurrency=32)
