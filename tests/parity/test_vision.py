"""Images, on the real SmolVLM2's tokenizer and layout."""

import base64
import io
import json
import shutil

import numpy as np
import openai
import pytest
import torch
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw
from processes import serving
from tiny_models import png, reachable
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil
from transformers.models.smolvlm.processing_smolvlm import get_image_prompt_string

from vla_runtime import DecodeError, TextGenerator
from vla_runtime.cli.main import main
from vla_runtime.text.pictures import Picture

REAL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Small random weights, and tiles of 64 pixels."""
    folder = tmp_path_factory.mktemp("vlm")
    source = snapshot_download(reachable(REAL), allow_patterns=["*.json", "*.txt"])
    shutil.copytree(source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    config = AutoConfig.from_pretrained(folder)
    small = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config.text_config.update(small | {"num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2})
    config.vision_config.update(small | {"image_size": 64, "patch_size": 8, "initializer_range": 0.2})
    config.initializer_range = 0.2
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    sizes = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}
    SmolVLMImageProcessorPil.from_pretrained(folder, **sizes).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def generator(folder):
    return TextGenerator(folder)


def stock_answer(folder, images, question, count, **options):
    """As SmolVLMProcessor would prepare it, which needs torchvision for its videos."""
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    seen = SmolVLMImageProcessorPil.from_pretrained(folder)(
        [images], return_tensors="pt", return_row_col_info=True, **options
    )
    vision = model.config.vision_config
    tokens = (vision.image_size // vision.patch_size // model.config.scale_factor) ** 2
    markers = "<fake_token_around_image>", "<image>", "<global-img>"
    grids = zip(seen.pop("rows")[0], seen.pop("cols")[0], strict=True)
    spelt = "".join(get_image_prompt_string(int(rows), int(columns), tokens, *markers) for rows, columns in grids)
    text = f"<|im_start|>User:{spelt}{question}<end_of_utterance>\nAssistant:"
    ids = AutoTokenizer.from_pretrained(folder)(text, add_special_tokens=False, return_tensors="pt")
    return model.generate(**ids, **seen, max_new_tokens=count, do_sample=False)[0, ids["input_ids"].shape[1] :].tolist()


def noise(seed, height, width):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


@pytest.mark.parametrize("shapes", [[(48, 64)], [(200, 30)], [(1, 1)], [(90, 90), (33, 170)]])
def test_the_answer_is_that_of_transformers(folder, generator, shapes):
    answers = []
    for seed in (0, 1):  # the same prompt's text, so a cache that ignored the pixels would answer alike
        images = [noise(seed, *shape) for shape in shapes]
        answers.append(generator.generate("What is it?", images=images, max_tokens=12).token_ids)
        assert answers[-1] == stock_answer(folder, images, "What is it?", 12)
    assert answers[0] != answers[1]


def test_an_answer_about_an_image_is_held_to_its_schema(generator):
    schema = {"type": "array", "items": {"type": "string", "maxLength": 9}, "minItems": 2, "maxItems": 2}
    shape = {"type": "json_schema", "json_schema": {"schema": schema}}
    first, plain, other = (
        json.loads(
            generator.generate("What?", images=[noise(seed, 48, 64)], response_format=shape, speculation=depth).text
        )
        for seed, depth in ((0, 8), (0, "off"), (1, 8))
    )
    assert first == plain != other
    assert [len(word) <= 9 for word in first] == [True, True]


def test_the_command_takes_an_image(folder, generator, tmp_path, capsys):
    noise(0, 48, 64).save(file := tmp_path / "a b.png")
    assert main(["generate", "<image>?", "--image", str(file), "--model", folder, "--max-tokens", "9", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["token_ids"] == generator.generate("<image>?", images=[file], max_tokens=9).token_ids


def test_real_weights_see_through_the_server():
    image = Image.new("RGB", (320, 240), "white")
    ImageDraw.Draw(image).ellipse((90, 50, 230, 190), "blue")
    image.save(buffer := io.BytesIO(), "PNG")
    url = {"url": f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}", "detail": "low"}
    content = [{"type": "image_url", "image_url": url}, {"type": "text", "text": "What colour is the circle?"}]
    with serving("--model", reachable(REAL), "--http", "127.0.0.1:0", "--device", "cpu") as process:
        client = openai.OpenAI(base_url=f"{process.ready['http']}/v1", api_key="none")
        messages = [{"role": "user", "content": content}]
        done = client.chat.completions.create(model=REAL, messages=messages, max_tokens=10, temperature=0)
    expected = stock_answer(REAL, [image], "What colour is the circle?", 10, do_image_splitting=False)
    assert done.choices[0].message.content == AutoTokenizer.from_pretrained(REAL).decode(expected, True)
    assert "blue" in done.choices[0].message.content.lower()


def saved(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def test_an_image_is_read_as_a_viewer_shows_it():
    turned = Image.Exif()
    turned[274] = 6
    assert Picture.read(saved(Image.new("RGB", (8, 4)), "JPEG", exif=turned)).pixels().size == (4, 8)
    assert Picture.read(saved(Image.new("RGBA", (2, 2)))).pixels().getpixel((0, 0)) == (255, 255, 255)
    assert Picture.read(saved(Image.new("I;16", (2, 2), 0x8000))).pixels().getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: png()[:60], "damaged"),
        (lambda: saved(Image.new("1", (6000, 6000))), "25,000,000 pixels"),
        (lambda: png() + bytes(10 * 2**20), "10 MiB"),
        (lambda: np.zeros((4, 4, 3)), "uint8"),
    ],
)
def test_a_bad_image_is_named(make, message):
    with pytest.raises(DecodeError, match=message):
        Picture.read(make())
