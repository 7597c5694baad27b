"""/tokenize, /detokenize and /tokenizer_info."""

from fastapi import Response

from ferrule.api.llm import LLM
from ferrule.server.service import Served
from ferrule.server.shapes import Many, Shape
from ferrule.server.transport import Json, new_router
from ferrule.text.chat import TEMPLATE_KEY

router = new_router()


class Tokenize(Shape):
    """llama-server's names, and then vLLM's."""

    NEUTRAL = {"with_pieces": (False,)}

    model: str = ""
    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    prompt: str = ""
    add_special_tokens: bool = False


class Detokenize(Shape):
    model: str = ""
    tokens: Many[int]


@router.post("/tokenize")
async def tokenize(body: Tokenize, service: Served) -> Response:
    def answer(llm: LLM) -> Json:
        opened = body.add_special or body.add_special_tokens
        tokens = llm.tokenize(body.content or body.prompt, bos=opened, controls=body.parse_special)
        return Json({"tokens": tokens, "count": len(tokens)})

    async with service.use(await service.find(body.model), LLM) as resident:
        return await service.tokenizing(answer, resident.loaded)


@router.post("/detokenize")
async def detokenize(body: Detokenize, service: Served) -> Response:
    async with service.use(await service.find(body.model), LLM) as resident:
        return await Json.built(lambda: dict.fromkeys(("content", "prompt"), resident.loaded.detokenize(body.tokens)))


@router.get("/tokenizer_info")
async def tokenizer_info(service: Served, model: str = "") -> Response:
    """With this, lm-eval needs no copy of the tokenizer."""
    async with service.use(await service.find(model), LLM) as resident:
        llm = resident.loaded
        ids = {f"{name}_token": llm.metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("bos", "eos")}
        texts = {name: None if token is None else llm.detokenize([token]) for name, token in ids.items()}
        return Json(texts | {"chat_template": llm.metadata.get(TEMPLATE_KEY)})
