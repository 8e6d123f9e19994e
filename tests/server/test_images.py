"""Images in chats: upstream's answers, where images may come from, and files as cameras and editors save them."""

import base64
import http.server
import io
import struct
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from PIL import Image, ImageCms, ImageOps
from running import CHAT, CHECKPOINTS, PARIS, Server, eventually, expected

PATH = CHECKPOINTS / "images/wide.png"
WIDE, ELLIPSE = Image.open(PATH).convert("RGB"), "A red ellipse."
FIRST = "messages[0].content[0]"
MAX_BYTES = 32 << 20
SEERS = ["internvl2-awq", "internvl3-hf", "qwen-vl-gptq", "qwen2_5-vl-awq", "qwen3-vl-w4a16", "smolvlm"]


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def part(source, **options):
    """From a URL or a file's bytes."""
    url = source if isinstance(source, str) else f"data:image/png;base64,{base64.b64encode(source).decode()}"
    return {"type": "image_url", "image_url": {"url": url, **options}}


def about(*sources, **options):
    parts = [part(source, **options) for source in sources]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is this?"}]}]


def sent(chat):
    """One of upstream's chats, as a client sends it."""

    def with_file(given):
        return part((CHECKPOINTS / given["image"]).read_bytes()) if given["type"] == "image" else given

    return [
        {**message, "content": list(map(with_file, message["content"]))}
        if isinstance(message["content"], list)
        else message
        for message in chat["messages"]
    ]


def refusal(server, messages):
    with pytest.raises(openai.BadRequestError) as error:
        server.chat(messages, max_tokens=1)
    return f"{error.value.param}: {error.value.body['message']}"


def impression(server, file):
    """The likeliest first tokens and their log-probabilities."""
    [first] = server.chat(about(file), max_tokens=1, logprobs=True, top_logprobs=20).choices[0].logprobs.content
    return {top.token: top.logprob for top in first.top_logprobs}


def distance(one, other):
    return max((abs(one[token] - other[token]) for token in one.keys() & other.keys()), default=np.inf)


def noise(seed):
    return saved(Image.fromarray(np.random.default_rng(seed).integers(0, 256, (97, 211, 3), np.uint8)))


class Files(http.server.BaseHTTPRequestHandler):
    is_cut = False

    def do_GET(self):
        self.server.asked.append(self)
        route, _, rest = self.path.partition("?")
        redirects = {"/to": rest, "/loop": "/loop"}
        body = PATH.read_bytes() + bytes(MAX_BYTES if route == "/huge" else 0)
        self.send_response(302 if route in redirects else 404 if route == "/missing" else 200)
        self.send_header("Location", redirects.get(route, ""))
        if route not in ["/huge", "/endless"]:
            self.send_header("Content-Length", len(body) + (route == "/short"))
        self.end_headers()
        if route == "/stalled":
            self.server.released.wait()
        try:
            self.wfile.write(body)
            while route == "/endless" and not self.server.released.is_set():
                self.wfile.write(bytes(2000))
                time.sleep(0.01)
        except ConnectionError:
            self.is_cut = True

    def log_message(self, *_):
        pass


class Host(http.server.ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Files)
        self.name, self.asked, self.released = f"127.0.0.1:{self.server_port}", [], threading.Event()
        self.url = f"http://{self.name}"
        threading.Thread(target=self.serve_forever, args=[0.02]).start()

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()


@pytest.fixture(scope="module")
def seer():
    with Server(model="internvl2-awq") as server:
        yield server


@pytest.mark.parametrize("model", SEERS)
def test_with_no_flag_every_chat_gets_upstreams_answer(model):
    with Server(model=model, plain=True) as server:
        [card] = server.client.models.list()
        assert card.can_see
        for chat in expected(model)["chats"]:
            reply = server.client.chat.completions.create(model=card.id, messages=sent(chat), temperature=0)
            assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (chat["text"], "stop")
            counts = (reply.usage.prompt_tokens, reply.usage.completion_tokens)
            assert counts == (len(chat["prompt_ids"]), len(chat["output_ids"]))


@pytest.mark.parametrize("model", ["internvl2-awq", "qwen-vl-gptq"])
def test_image_markup_in_text_opens_nothing(model):
    with Server(model=model) as server, Host() as host:
        for text in [f"Picture 1: <img>{PATH}</img>\n", f"<img>{host.url}/</img>", "<image><IMG_CONTEXT><imgpad>"]:
            assert server.chat(text, max_tokens=1).usage.prompt_tokens < 256
        assert (server.metric("image_tiles_encoded_total"), host.asked) == (0, [])


def test_a_part_may_be_spelled_in_any_of_the_usual_ways(seer):
    digits = base64.encodebytes(PATH.read_bytes()).decode().rstrip("=\n")
    messages = about(f"DATA:application/octet-stream;BASE64,{digits}", detail="auto")
    assert "".join(chunk.choices[0].delta.content or "" for chunk in seer.chat(messages, stream=True)) == ELLIPSE
    messages[0]["content"][0]["image_url"] = part(PATH.read_bytes())["image_url"]["url"]
    assert [choice.message.content for choice in seer.chat(messages, n=2, temperature=0).choices] == [ELLIPSE] * 2


def test_detail_and_max_dynamic_patch_choose_the_tiles(seer):
    def tiles(**options):
        return (seer.chat(about(noise(0), **options), max_tokens=1).usage.prompt_tokens - 29) / 4

    assert [tiles(), tiles(detail="high"), tiles(detail="low"), tiles(max_dynamic_patch=12)] == [3, 3, 1, 9]
    assert "max_dynamic_patch" in refusal(seer, about(noise(0), max_dynamic_patch=65))


def test_a_text_model_refuses_an_image(tiny):
    assert not tiny.client.models.retrieve("tiny").can_see
    assert refusal(tiny, about(PATH.read_bytes())).startswith(f"{FIRST}.type: ")


def test_a_seen_image_is_not_encoded_again(seer):
    before, first = seer.metric("image_tiles_encoded_total"), about(noise(1))
    seer.chat(first, max_tokens=1)
    assert seer.metric("image_tiles_encoded_total") == before + 3
    # The system message puts it out of the prefix cache's reach.
    moved = seer.chat([{"role": "system", "content": "Look."}, *first], max_tokens=1)
    assert moved.usage.prompt_tokens_details.cached_tokens == 0
    seer.chat([*first, {"role": "assistant", "content": "Noise."}, *about(noise(1), noise(2))], max_tokens=1)
    assert seer.metric("image_tiles_encoded_total") == before + 6


def test_the_prefix_cache_tells_images_apart(seer):
    dotted = WIDE.copy()
    dotted.putpixel((200, 90), (0, 0, 0))
    files = [noise(3), noise(4), saved(dotted), saved(dotted.rotate(180))]
    cached = [seer.chat(about(file), max_tokens=1).usage.prompt_tokens_details.cached_tokens for file in files * 2]
    assert cached == [0] * 4 + [32] * 4
    with Server(model="internvl2-awq") as fresh, ThreadPoolExecutor(4) as pool:
        at_once = list(pool.map(lambda file: impression(fresh, file), files))
    assert at_once == [impression(seer, file) for file in files]


def test_nothing_is_fetched_by_default_and_no_file_is_read(seer):
    with Host() as host:
        assert "--allowed-media-domains" in refusal(seer, about(f"{host.url}/wide.png"))
        assert host.asked == []
    for url in [str(PATH), PATH.as_uri(), f"file://localhost{PATH}", "wide.png", ""]:
        assert refusal(seer, about(url)) == f"{FIRST}.image_url: the image must be a data:, http: or https: URL"


def test_images_come_only_from_allowed_hosts():
    with Host() as host, Host() as other:
        hub = {"HF_ENDPOINT": host.url, "HF_TOKEN": "made-up", "no_proxy": "*"}
        with Server("--allowed-media-domains", host.name, model="internvl2-awq", **hub) as server:
            for path in ["/wide.png", "/to?/wide.png", f"/to?{host.url}/to?wide.png"]:
                assert server.answer(about(host.url + path)) == ELLIPSE
            for url, words in [
                (other.url, "not among the --allowed-media-domains"),
                (f"http://{host.name}@{other.name}/", "not among"),
                (f"{host.url}/to?{other.url}/", "redirects to"),
                (f"{host.url}/to?{PATH.as_uri()}", "redirects to"),
                (f"{host.url}/loop", "redirects more than 5 times"),
                (f"{host.url}/missing", "404"),
                (f"{host.url}/short", "cannot be fetched"),
                (f"{host.url}/huge", f"limit of {MAX_BYTES} bytes"),
            ]:
                assert words in (problem := refusal(server, about(url))) and "HF_" not in problem
        assert other.asked == [] and not any("Authorization" in request.headers for request in host.asked)


def test_a_stalled_host_is_given_up():
    with Host() as host:
        flags = ["--allowed-media-domains=127.0.0.1", "--client-timeout=1"]
        with Server(*flags, model="internvl2-awq", no_proxy="*") as server:
            assert "took too long" in refusal(server, about(f"{host.url}/stalled"))


def test_a_stalled_host_holds_up_no_text():
    with Host() as host, Server("--allowed-media-domains", host.name, model="internvl2-awq", no_proxy="*") as server:
        waiting = [server.send(CHAT, {"messages": about(f"{host.url}/stalled"), "max_tokens": 1}) for _ in range(40)]
        eventually(lambda: len(host.asked) >= 16)
        assert server.answer() == PARIS
        host.released.set()
        assert [connection.getresponse().status for connection in waiting] == [200] * 40


def test_images_take_turns_and_those_of_a_client_that_left_are_dropped():
    large = [saved(Image.new("1", (800, 800)))] * 30
    with Host() as host, Server("--allowed-media-domains", host.name, model="internvl2-awq", no_proxy="*") as server:
        # The host sees when the first image is reached, and when the last is.
        messages = about(f"{host.url}/first", *large, f"{host.url}/last", detail="low")
        leaving = server.send(CHAT, {"messages": messages})
        eventually(lambda: host.asked)
        assert server.answer(about(PATH.read_bytes())) == ELLIPSE
        leaving.close()
        # Taking turns with this one, the other request would come to its end.
        server.chat(about(*large, detail="low"), max_tokens=1)
        assert [request.path for request in host.asked] == ["/first"]


def test_a_download_ends_with_its_client():
    flags = ["--allowed-media-domains=127.0.0.1", "--client-timeout=1000"]
    with Host() as host, Server(*flags, model="internvl2-awq", no_proxy="*") as server:
        leaving = server.send(CHAT, {"messages": about(f"{host.url}/endless")})
        eventually(lambda: host.asked)
        leaving.close()
        eventually(lambda: host.asked[0].is_cut)


def test_stalled_hosts_hold_up_no_large_request():
    with Host() as host, Server("--allowed-media-domains", host.name, model="internvl2-awq", no_proxy="*") as server:
        padding = {"user": "a" * 100_000}
        waiting = [server.send(CHAT, {"messages": about(f"{host.url}/stalled"), **padding}) for _ in range(4)]
        eventually(lambda: len(host.asked) == 4)
        assert server.answer(about(PATH.read_bytes()), **padding) == ELLIPSE
        host.released.set()
        assert [connection.getresponse().status for connection in waiting] == [200] * 4


def test_what_hides_beside_the_pixels_is_bounded_too():
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    png, gif = PATH.read_bytes(), saved(Image.new("P", (1, 1)), "GIF")
    swollen_profile = png[:33] + chunk(b"iCCP", b"a\0\0" + zlib.compress(bytes(300 << 20), 1)) + png[33:]
    frame = b"," + struct.pack("<4H", 0, 0, 1, 1)
    large_frame = gif.replace(frame, b"," + struct.pack("<4H", 0, 0, 11_000, 11_000))
    with Server(model="internvl2-awq") as server:
        assert server.answer(about(swollen_profile)) == ELLIPSE
        assert "Memory limit" in refusal(server, about(large_frame))
        assert server.peak_megabytes() < 250


def claiming(width, height):
    """A PNG whose header has another size than its pixels, so that decoding it would fail."""
    file = PATH.read_bytes()
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def test_limits_refuse_before_decoding(seer):
    gif = saved(WIDE, "GIF")
    for file in [claiming(8193, 8192), claiming(65537, 1), gif[:6] + b"\xff" * 4 + gif[10:]]:
        assert "pixels, and the limit is" in refusal(seer, about(file))
    assert f"limit of {MAX_BYTES} bytes" in refusal(seer, about(bytes(MAX_BYTES + 1)))
    assert refusal(seer, about(*[b"no image"] * 33)).startswith("messages: 33 images is over the limit of 32")
    assert seer.call(CHAT, b"", Content_Length=str((64 << 20) + 1)).status == 413
    with Server("--session-len=20", model="internvl2-awq") as server:
        assert "the context holds 20" in refusal(server, about(noise(0), noise(0), b"no image"))


def test_a_damaged_file_is_a_400_that_says_so(seer):
    wholes = [saved(WIDE, format) for format in ["PNG", "JPEG", "WEBP", "GIF"]]
    wholes += [saved(WIDE, "JPEG", progressive=True), saved(WIDE, "WEBP", lossless=True)]
    cases = [(whole[:end], "it again") for whole in wholes for end in [20, len(whole) // 2, len(whole) * 9 // 10]]
    cases += [(file, "is not PNG, JPEG, WebP or GIF") for file in [b"", b"<html>", saved(WIDE, "TIFF")]]
    cases += [("data:image/png;base64,@@@@", "not in base 64"), ("data:image/png,abc", "must be written like")]
    for source, words in cases:
        problem = refusal(seer, about(source))
        assert problem.startswith(f"{FIRST}.image_url: the image ") and words in problem
    chance = np.random.default_rng(0)
    for whole in wholes * 10:
        file = np.frombuffer(whole, np.uint8).copy()
        file[chance.integers(12, min(len(file), 700), 2)] = chance.integers(0, 256, 2)
        assert seer.call(CHAT, {"messages": about(file.tobytes()), "max_tokens": 1}).status in [200, 400]


def turned(orientation, format, **options):
    (exif := Image.Exif())[0x0112] = orientation
    return saved(WIDE, format, exif=exif, **options)


def translucent(mode):
    image = WIDE.convert(mode)
    image.putalpha(Image.linear_gradient("L").resize(WIDE.size))
    return image


def animated(format, **options):
    return saved(WIDE, format, save_all=True, append_images=[ImageOps.invert(WIDE)], **options)


def swapped_profile():
    """sRGB, with its red and blue primaries exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")


def linear_grey_profile():
    profile = bytearray(swapped_profile().replace(b"rTRC", b"kTRC"))
    profile[16:20] = b"GRAY"
    curve = profile.index(b"para")
    profile[curve : curve + 12] = b"curv" + bytes(8)
    return bytes(profile)


def as_shown(file):
    """What a viewer shows, by Pillow and Little CMS."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    if image.mode == "I;16":
        image = Image.fromarray((np.array(image) // 257).astype(np.uint8))
    if len(profile := image.info.get("icc_profile") or b"") > 128:
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
    shown = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return saved(Image.fromarray(np.array(shown.convert("RGB"))))


VARIANTS = {
    **{f"jpeg turned {way}": turned(way, "JPEG") for way in range(1, 9)},
    "png turned": turned(6, "PNG"),
    "webp turned": turned(8, "WEBP", lossless=True),
    "png alpha": saved(translucent("RGB")),
    "png grey alpha": saved(translucent("L")),
    "png palette": saved(WIDE.quantize(16), bits=4),
    "png palette alpha": saved(WIDE.quantize(16), transparency=bytes(range(0, 256, 16))),
    "png 16 bits": saved(Image.fromarray(np.array(WIDE.convert("L"), np.uint16) * 257)),
    "png 1 bit": saved(WIDE.convert("1")),
    "png grey": saved(WIDE.convert("L")),
    "png profile": saved(WIDE, icc_profile=swapped_profile()),
    "png grey profile": saved(WIDE.convert("L"), icc_profile=linear_grey_profile()),
    "png damaged profile": saved(WIDE, icc_profile=b"no profile"),
    "png animated": animated("PNG"),
    "jpeg grey": saved(WIDE.convert("L"), "JPEG"),
    "jpeg cmyk": saved(WIDE.convert("CMYK"), "JPEG"),
    "jpeg rgb": saved(WIDE, "JPEG", keep_rgb=True),
    "jpeg progressive": saved(WIDE, "JPEG", progressive=True),
    "jpeg restarts": saved(WIDE, "JPEG", restart_marker_rows=1, subsampling="4:2:2"),
    "jpeg profile": saved(WIDE, "JPEG", icc_profile=swapped_profile()),
    "jpeg with a second picture": animated("MPO"),
    "jpeg with a video after it": saved(WIDE, "JPEG") + b"\0\0\0\x18ftypmp42" + bytes(999),
    "gif animated": animated("GIF"),
    "gif transparent": saved(WIDE.quantize(4), "GIF", transparency=0),
    "webp lossy": saved(WIDE, "WEBP"),
    "webp alpha": saved(translucent("RGB"), "WEBP"),
    "webp profile": saved(WIDE, "WEBP", lossless=True, icc_profile=swapped_profile()),
    "webp animated": animated("WEBP", lossless=True),
}


@pytest.fixture(scope="module")
def exact():
    """With int8 activations, a pixel's last bit can move the answer nearly as much as a mirrored image does."""
    with Server(model="internvl2-awq", backend="reference") as server:
        yield server


@pytest.mark.parametrize("name", VARIANTS)
def test_a_file_looks_to_the_model_as_it_does_to_a_person(exact, name):
    # Ignoring an orientation, a profile or transparency gives about 0.03 or more.
    assert distance(impression(exact, VARIANTS[name]), impression(exact, as_shown(VARIANTS[name]))) < 0.003
