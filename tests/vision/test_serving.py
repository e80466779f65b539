"""Images through `vllm serve`, against transformers' InternVL in fp32."""

import base64
import io
import random
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from tests.harness.layouts import FEW_GRAPHS
from tests.harness.server import Server
from tests.harness.trial import check_decoding_stays_in_graphs
from vllm_ascend_mtp.reference.parser import tokens
from vllm_ascend_mtp.reference.parser.model import TILE, cut_tiles
from vllm_ascend_mtp.vision.tiling import choose_grid

pytestmark = pytest.mark.slow

# Fewer than the largest image has, so that one is cut across steps.
STEP_TOKENS, LARGEST_IMAGE = 96, 104


@pytest.fixture(scope="module")
def server(internvl):
    flags = "--trust-remote-code", "--max-model-len", 1024, "--max-num-seqs", 4, *FEW_GRAPHS
    flags += "--max-num-batched-tokens", STEP_TOKENS, "--num-gpu-blocks-override", 64
    flags += "--worker-extension-cls", "tests.vision.windows.ImageWindows"
    flags += "--attention-backend", "FLASHINFER"
    with Server(internvl, *flags, env={"MAX_PATCHES_WITH_RESIZE": "true"}) as started:
        yield started


def blotches(width, height, seed):
    coarse = Image.frombytes("RGB", (6, 6), random.Random(seed).randbytes(108))
    return coarse.resize((width, height), Image.Resampling.NEAREST)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def ask(server, *files, max_tokens=12, text="Read it.", **options):
    urls = (f"data:image/png;base64,{base64.b64encode(file).decode()}" for file in files)
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return server.post(
        "/v1/chat/completions",
        messages=[{"role": "user", "content": [*parts, {"type": "text", "text": text}]}],
        max_tokens=max_tokens,
        temperature=0,
        ignore_eos=True,
        logprobs=True,
        return_token_ids=True,
        **options,
    )


def tiles_of(*images):
    return torch.cat([cut_tiles(each, choose_grid(*each.size, tile_size=TILE)) for each in images])


def check_answer(oracle, reply, *images):
    assert reply.ok, reply.text
    prompt, (choice,) = reply.json()["prompt_token_ids"], reply.json()["choices"]
    said = torch.tensor(choice["token_ids"])
    embedded = oracle.embed(torch.tensor(prompt), tiles_of(*images) if images else None)
    whole = torch.cat([embedded, oracle.embed(said[:-1])])
    states = oracle.model.language_model(inputs_embeds=whole[None]).last_hidden_state
    expected = oracle.lm_head(states[0, -len(said) :]).log_softmax(-1).gather(1, said[:, None])
    found = torch.tensor([[entry["logprob"]] for entry in choice["logprobs"]["content"]])
    torch.testing.assert_close(found, expected, atol=0.15, rtol=0)


def grey(seed):
    image = blotches(95, 108, seed).convert("L")
    return saved(image), image


def grey_in_16_bits(seed):
    image = blotches(95, 108, seed).convert("L")
    return saved(Image.fromarray(np.asarray(image).astype(np.uint16) * 257)), image


def black_and_white(seed):
    image = blotches(112, 168, seed).convert("1")
    return saved(image, "TIFF", compression="group4"), image


def palette(seed):
    image = blotches(90, 144, seed)
    return saved(image.quantize(), "GIF"), image


def cmyk(seed):
    image = blotches(125, 125, seed)
    return saved(image.convert("CMYK"), "JPEG", quality=100), image


def transparent(seed):
    image = blotches(150, 125, seed)
    holed = image.convert("RGBA")
    holed.paste((0, 0, 0, 0), (0, 0, 90, 90))
    image.paste("white", (0, 0, 90, 90))
    return saved(holed), image


def transparent_palette(seed):
    holed = blotches(150, 125, seed).quantize()
    image = holed.convert("RGB")
    holed.paste(5, (0, 0, 90, 90))
    image.paste("white", mask=Image.fromarray(np.asarray(holed) == 5))
    return saved(holed, transparency=5), image


def rotated(seed):
    image, exif = blotches(112, 168, seed), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    sideways = image.transpose(Image.Transpose.ROTATE_90)
    return saved(sideways, "JPEG", exif=exif, quality=100, subsampling=0), image


def sized(width, height):
    def plain(seed):
        image = blotches(width, height, seed)
        return saved(image), image

    return pytest.param(plain, id=f"{width}x{height}")


KINDS = [grey, grey_in_16_bits, black_and_white, palette, cmyk, transparent, transparent_palette]
KINDS += [rotated, sized(1, 1), sized(280, 280), sized(60_000, 3), sized(1, 60_000)]


@pytest.mark.parametrize("make", KINDS)
def test_the_tower_sees_what_a_viewer_would_show(server, oracle, make, request):
    file, shown = make(seed=request.node.name)
    reply = ask(server, file)
    assert reply.ok, reply.text
    expected = oracle.model.get_image_features(tiles_of(shown)).pooler_output.flatten(0, 1)
    assert reply.json()["prompt_token_ids"].count(tokens.IMAGE) == len(expected)
    (found,) = server.rpc("newest_features")
    assert (torch.tensor(found) - expected).norm() < 0.03 * expected.norm()
    check_answer(oracle, reply, shown)


def claiming(width, height):
    """A small PNG whose header gives this size."""
    file = saved(blotches(8, 8, 0))
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("file", "message"),
    [
        pytest.param(b"", "Failed to load image", id="empty"),
        pytest.param(b"%PDF-1.7", "Failed to load image", id="no image"),
        pytest.param(saved(blotches(200, 200, 0))[:200], "Failed to load image", id="cut PNG"),
        pytest.param(saved(blotches(200, 200, 0), "JPEG")[:900], "Failed to load", id="cut JPEG"),
        pytest.param(claiming(13_400, 13_400), "178956970 pixels", id="oversized"),
    ],
)
def test_a_broken_or_oversized_image_gets_a_400(server, file, message):
    reply = ask(server, file)
    assert reply.status_code == 400, reply.text
    assert message in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("images", "options"),
    [
        pytest.param(10, {}, id="more than the context holds"),
        pytest.param(1, {"text": "<image><image>"}, id="more places than images"),
        pytest.param(1, {"mm_processor_kwargs": {"image_size": 112}}, id="tiles of another size"),
    ],
)
def test_a_request_that_the_model_cannot_take_gets_a_400(server, images, options):
    reply = ask(server, *(saved(blotches(280, 280, n)) for n in range(images)), **options)
    assert reply.status_code == 400, reply.text
    assert ask(server).ok


def test_pixels_are_let_go_while_decoding(server):
    server.rpc("watch_pixels")
    assert ask(server, saved(blotches(112, 168, "held"))).ok
    (held,) = server.rpc("watched_pixels")
    assert held[-1] == 0


def test_requests_with_none_or_several_images_share_steps(server, oracle):
    rng = random.Random(0)
    requests = [
        [blotches(rng.randint(30, 300), rng.randint(30, 300), rng.random()) for _ in range(n % 3)]
        for n in range(12)
    ]
    with ThreadPoolExecutor(6) as pool:
        replies = pool.map(lambda images: ask(server, *map(saved, images), max_tokens=30), requests)
    for reply, images in zip(replies, requests, strict=True):
        check_answer(oracle, reply, *images)
    check_decoding_stays_in_graphs(server)
    assert 0 < server.ask_every_rank("cached_image_tokens")[0] <= LARGEST_IMAGE
