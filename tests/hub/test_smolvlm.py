"""SmolVLM's real checkpoint, from the download to its answers about pictures."""

import base64
import io
import json
import os

import httpx2
import pytest
from huggingface_hub import errors
from PIL import Image, ImageDraw, ImageFont

from hipfire_cli.engine import Engine, Options
from hipfire_cli.hub.download import HubError
from hipfire_cli.hub.hf_cache import HubCache
from hipfire_cli.settings import Settings
from tests.support.servers import serving
from tests.support.transformers_models import libraries

pytestmark = pytest.mark.hub

NAME, WORD, SHAPE = "HuggingFaceTB/SmolVLM-256M-Instruct", "What word is this?", "What shape is this?"


def drawn(question):
    image = Image.new("RGB", (640, 160) if question == WORD else (400, 400), "white")
    if question == WORD:
        ImageDraw.Draw(image).text((60, 20), "HARBOR", "black", ImageFont.load_default(110))
    else:
        ImageDraw.Draw(image).ellipse((80, 80, 320, 320), "red")
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    yield (folder := tmp_path_factory.mktemp("home"))
    for file in folder.rglob("*.gguf"):
        file.unlink()


@pytest.fixture(scope="module")
def one_tile(home):
    """A whole picture takes 17 passes of the tower, which is too long for each test."""
    try:
        engine = Engine(NAME, device="cpu", settings=Settings(home=home), image_max_tokens=64)
    except HubError as error:
        if os.environ.get("CI") == "true" and isinstance(error.__cause__, errors.HfHubHTTPError):
            raise
        pytest.skip(f"needs huggingface.co: {error}")
    with engine:
        yield engine


def test_it_reads_a_word_and_names_a_shape_in_each_api(one_tile):
    anthropic = pytest.importorskip("anthropic")
    with serving(one_tile) as served:
        plain = httpx2.Client(trust_env=False)
        openai, claude = (
            served.client(),
            anthropic.Anthropic(base_url=served.url, api_key="none", http_client=plain),
        )
        for question, expected in (WORD, "harbor"), (SHAPE, "circle"):
            data = base64.b64encode(drawn(question)).decode()
            url, text = f"data:image/png;base64,{data}", {"type": "text", "text": question}
            source = {"type": "base64", "media_type": "image/png", "data": data}
            chat, items, blocks = (
                [{"role": "user", "content": parts}]
                for parts in (
                    [{"type": "image_url", "image_url": {"url": url}}, text],
                    [{"type": "input_image", "image_url": url}, text | {"type": "input_text"}],
                    [{"type": "image", "source": source}, text],
                )
            )
            usual = {"model": NAME, "extra_body": {"temperature": 0}}
            answers = {
                openai.chat.completions.create(messages=chat, max_tokens=16, **usual)
                .choices[0]
                .message.content,
                openai.responses.create(input=items, max_output_tokens=16, **usual).output_text,
                claude.messages.create(messages=blocks, max_tokens=16, **usual).content[0].text,
            }
            assert len(answers) == 1 and expected in answers.pop().lower()
    assert one_tile.loaded.runner.encoder.passes == 2


def test_prompts_are_transformers(one_tile, home):
    transformers, (folder,) = libraries()[1], HubCache(NAME).folder.glob("snapshots/*")
    files = [drawn(WORD), drawn(SHAPE)]
    images = [Image.open(io.BytesIO(file)) for file in files]
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
        image_seq_len=64,
        chat_template=json.loads((folder / "chat_template.json").read_text())["chat_template"],
    )
    parts = [
        {"type": "image", "image": files[0]},
        {"type": "text", "text": WORD},
        {"type": "image", "image": files[1]},
    ]
    with Engine(NAME, device="cpu", settings=Settings(home=home)) as engine:
        for count, content in (2, parts), (1, parts[1::-1]), (0, parts[1:2]):
            messages = [{"role": "user", "content": content}]
            text = processor.apply_chat_template(messages, add_generation_prompt=True)
            expected = processor(text=text, images=[images[:count]] if count else None)["input_ids"][0]
            assert engine.prompts.count(messages, Options()) == list(expected)
