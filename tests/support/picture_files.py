"""A picture's file, and a way to see which pictures a request brings to a model that has no tower."""

import base64
from dataclasses import replace

from hipfire_cli.request.prompt_builder import PromptBuilder

_ONE_PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
PICTURE, PICTURE_URL = base64.b64decode(_ONE_PIXEL), f"data:image/png;base64,{_ONE_PIXEL}"


def pictures_asked_for(monkeypatch):
    """A list that gains each prompt's pictures. The model is then given the text alone."""
    asked, build = [], PromptBuilder.build

    def text_of(message, found):
        if isinstance(parts := message["content"], str):
            return message
        found += [part["image"] for part in parts if part["type"] == "image"]
        return {**message, "content": [part for part in parts if part["type"] != "image"]}

    def without_pictures(builder, content, options):
        asked.append(found := list(options.images))
        content = content if isinstance(content, str) else [text_of(each, found) for each in content]
        return build(builder, content, replace(options, images=()))

    monkeypatch.setattr(PromptBuilder, "build", without_pictures)
    return asked
