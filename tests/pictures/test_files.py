"""Pictures as people really save and send them, and those that must be refused."""

import base64
import io
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from hipfire_cli.engine import Options
from hipfire_cli.errors import ContextError, ModelError, PictureError, UsageError
from hipfire_cli.families.towers import read_tower
from hipfire_cli.text.picture_file import read_picture
from hipfire_cli.weights.gguf_file import open_gguf
from tests.support import gguf_edit
from tests.support.seeing_models import IDS, QWEN, picture
from tests.support.transformers_models import libraries

PNG = picture(40, 70)
PIXELS = np.asarray(Image.open(io.BytesIO(PNG)))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def pixels(source):
    found = read_picture(source, "it")
    shown = np.asarray(found.image(), int)
    assert shown.shape == (found.height, found.width, 3)
    return shown


def claiming(height, width):
    """A small PNG with the header of a picture of that size."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_exif_orientation_is_applied(kind):
    (exif := Image.Exif())[0x0112] = 6
    on_its_side = saved(
        Image.fromarray(np.rot90(PIXELS)), kind, exif=exif, lossless=True, quality=100, subsampling=0
    )
    assert abs(pixels(on_its_side) - PIXELS).mean() < 1


@pytest.mark.parametrize("form", ["RGBA", "LA", "P", "GIF", "RGB", "I;16"])
def test_what_is_transparent_lies_on_white(form):
    ink = np.eye(8, dtype=np.uint8)
    if form in ("RGBA", "LA"):
        file = saved(Image.fromarray(np.dstack([0 * ink] * (len(form) - 1) + [255 * ink])))
    elif form in ("P", "GIF"):
        (image := Image.fromarray(ink).convert("P")).putpalette([0] * 6)
        file = saved(image, "GIF" if form == "GIF" else "PNG", transparency=0, optimize=False)
    elif form == "RGB":
        file = saved(Image.fromarray(np.dstack([1 - ink] * 3)), transparency=(1, 1, 1))
    else:
        file = saved(Image.fromarray((1 - ink).astype(np.uint16)), transparency=1)
    assert (pixels(file) == 255 * (1 - ink)[..., None]).all()


@pytest.mark.parametrize(("mode", "kind"), [("P", "PNG"), ("L", "BMP"), ("1", "PNG"), ("CMYK", "JPEG")])
def test_other_modes_become_rgb(mode, kind):
    image = Image.fromarray(PIXELS).convert(mode)
    assert abs(pixels(saved(image, kind, quality=100)) - np.asarray(image.convert("RGB"))).mean() < 1


def test_16_bit_grey_is_scaled():
    assert (pixels(saved(Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257))) == PIXELS[..., :1]).all()


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP"])
def test_an_animation_gives_its_first_frame(kind):
    first, second = (Image.new("RGB", (9, 9), colour) for colour in ("red", "blue"))
    assert (
        pixels(saved(first, kind, save_all=True, append_images=[second], lossless=True)) == [255, 0, 0]
    ).all()


@pytest.mark.parametrize(
    "url",
    [
        "data:image/jpeg;base64," + base64.b64encode(PNG).decode(),
        "DATA:;charset=utf-8;BASE64," + base64.encodebytes(PNG).decode(),
        "data:image/png;base64," + base64.urlsafe_b64encode(PNG).decode().rstrip("="),
        "data:image/png," + "".join(f"%{byte:02x}" for byte in PNG),
    ],
    ids=["a wrong media type", "in lines", "safe for a URL", "with percents"],
)
def test_a_data_url_goes_by_its_bytes(url):
    assert (pixels(url) == PIXELS).all()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (PNG[: len(PNG) // 2], "cut short"),
        (picture(40, 70, kind="JPEG")[:-200], "cut short"),
        (picture(40, 70, kind="TIFF"), "is not a PNG"),
        (b"", "is not a PNG"),
        (claiming(9000, 9000), "over 67,108,864 pixels"),
        (claiming(10_000, 10_000), "over 67,108,864 pixels"),
        (claiming(100_000, 100_000), "over 67,108,864 pixels"),
        ("data:image/png;base64,a*bc", "not valid base64"),
        ("https://pictures.invalid/a.png", "Nothing is fetched"),
        (f"file://{__file__}", "Nothing is fetched"),
        (__file__, "Nothing is fetched"),
        (None, "Nothing is fetched"),
    ],
    ids=range(12),
)
def test_what_is_no_picture_is_refused(source, cause, recwarn):
    with pytest.raises(PictureError, match=f"Could not process image: it .*{cause}"):
        read_picture(source, "it")
    assert not recwarn.list


def test_sizes_are_transformers(model_of, tmp_path):
    from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    def tower(kind, **keys):
        path = open_gguf(model_of(kind).write(tmp_path))
        file = gguf_edit.rewrite(tmp_path / "mmproj-model.gguf", tmp_path / f"{kind}.gguf", keys)
        return read_tower(open_gguf(file), path)

    qwen, gemma = tower("qwen3.5", **{"clip.vision.image_min_pixels": None}), tower("gemma 31b")
    smol = tower("smolvlm", **{"clip.vision.image_size": 512, "clip.vision.preproc_image_size": 2048})
    tiles = libraries()[1].Idefics3ImageProcessorPil(
        size={"longest_edge": 2048}, max_image_size={"longest_edge": 512}
    )
    for size in np.exp(np.random.default_rng(0).uniform(0, 9, (2000, 2))).astype(int).tolist():
        if max(size) <= 200 * min(size):
            assert (
                32 * np.array(qwen.spelling(size).sizes[0]) == smart_resize(*size, 32, 1 << 16, 1 << 22)
            ).all()
        assert (
            48 * np.array(gemma.spelling(size).sizes[0])
            == get_aspect_ratio_preserving_size(*size, 16, 2520, 3)
        ).all()
        assert len(smol.spelling(size).sizes) == tiles.get_number_of_image_patches(*size, {})[0]


@pytest.fixture
def qwen(open_, model_of, tmp_path):
    return open_(model_of("qwen3.5").write(tmp_path))


def test_too_much_is_refused_before_the_tower_runs(qwen):
    with pytest.raises(ContextError, match="the context holds 256"):
        qwen.generate("ab", Options(images=[picture(600, 600)]))
    with pytest.raises(ContextError, match="the context holds 256"):  # and before the last is looked at
        qwen.generate("ab", Options(images=[picture(600, 600)] * 20 + [b""]))
    with pytest.raises(ContextError, match="more than 512 pictures"):
        qwen.generate("ab", Options(images=[picture(64, 64)] * 513))
    with pytest.raises(PictureError, match="200 times as long"):
        qwen.generate("ab", Options(images=[picture(2, 402)]))
    with pytest.raises(UsageError, match="--raw cannot go with a picture"):
        qwen.generate("ab", Options(images=[PNG], raw=True))
    with pytest.raises(UsageError, match="only a user or a tool"):
        qwen.generate([{"role": "system", "content": [{"type": "image", "image": PNG}]}])
    assert not qwen.loaded.runner.encoder.passes


@pytest.mark.parametrize("parse_special", [False, True])
def test_a_typed_placeholder_claims_no_picture(open_, model_of, tmp_path, parse_special):
    engine = open_(model_of("qwen3.5").write(tmp_path), settings={"parse_special": parse_special})
    parts = [QWEN, {"type": "image", "image": PNG}, QWEN]
    prompt = engine.request([{"role": "user", "content": parts}], Options()).prompt
    (frame,) = prompt.frames
    assert prompt.ids.count(IDS["<|vision_start|>"]) == 1 + 2 * parse_special
    assert engine.loaded.tokenizer.decode(prompt.ids[: frame.start]).endswith(f"user\n{QWEN}<|vision_start|>")
    with pytest.raises(UsageError, match="not valid Unicode"):
        engine.request("\udc040\udc04", Options(images=[PNG]))


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"clip.projector_type": "pixtral"}, {}, "'pixtral' is not supported"),
        ({"clip.projector_type": "idefics3"}, {}, "does not go with"),
        ({"clip.vision.projection_dim": 96}, {}, "another model's tower"),
        ({"clip.vision.is_deepstack_layers": [False, True]}, {}, "is_deepstack_layers"),
        ({"clip.vision.image_std": [0.5, 0.0, 0.5]}, {}, "image_std"),
        ({"clip.vision.attention.head_count": 1}, {}, "head_count"),
        ({}, {"v.deepstack.0.norm.weight": gguf_edit.pack(np.ones(4))}, "has the tensor v.deepstack"),
        ({}, {"v.blk.1.ln2.bias": None}, "v.blk.1.ln2.bias is missing"),
    ],
    ids=range(8),
)
def test_a_faulty_tower_is_refused_if_named_and_else_harms_no_text(
    open_, model_of, tmp_path, keys, tensors, cause
):
    path, tower = model_of("qwen3.5").write(tmp_path), tmp_path / "mmproj-model.gguf"
    gguf_edit.rewrite(tower, tower, keys, tensors)
    with pytest.raises(ModelError, match=cause):
        open_(path, mmproj=tower)
    engine, brief = open_(path), Options(max_tokens=2, ignore_eos=True)
    with pytest.raises((ModelError, PictureError), match=f"{cause}|reads only text"):
        engine.generate("ab", replace(brief, images=[PNG])).result()
    assert len(engine.generate("ab", brief).result().token_ids) == 2
