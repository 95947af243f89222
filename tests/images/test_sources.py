"""Where pictures may come from, and what loading them may cost. Every host is the test's own."""

import asyncio
import os
import threading
from base64 import encodebytes, urlsafe_b64encode
from types import SimpleNamespace

import pytest
from aiohttp import web

from ferrule.dialects.sglang.generate import Generate
from ferrule.engine import limits
from ferrule.images import download, pixels
from ferrule.utils.errors import BadRequest, ContextOverflow, Overloaded
from tests.support.images import (
    add_image_files,
    data_url,
    front_end,
    in_base64,
    noise,
    request_of,
    requests_of,
    saved,
)
from tests.support.server import wait_until

FILE = saved(noise(8, 8), "JPEG")
TENANTS = {"tenant_keys": {"a": "key-a", "b": "key-b"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return add_image_files(tmp_path_factory.mktemp("model"), "qwen3_vl")


async def loads(server, source):
    """Whether the source gives the picture in FILE."""
    return (await request_of(server, [source])).images == (await request_of(server, FILE)).images


async def refusal(server, source):
    with pytest.raises(BadRequest) as caught:
        await request_of(server, "Look:", [source])
    assert caught.value.field == "messages[0].content[1].image_url"
    return str(caught.value)


async def test_base64_is_read_as_tools_write_it(folder):
    server, lines = front_end(folder), encodebytes(FILE).decode().replace("\n", "\r\n")
    for text in (in_base64(FILE), lines, urlsafe_b64encode(FILE).decode().rstrip("=")):
        for prefix in ("", "data:image/jpeg;base64,", "DATA:image/png;name=a.png;BASE64,"):
            assert await loads(server, prefix + text)
    assert "valid base64" in await refusal(server, "data:image/png;base64,b'abcd'")
    assert "must begin like" in await refusal(server, "data:image/svg+xml,<svg/>")
    assert "absolute path" in await refusal(server, "ünknown.png")


async def test_a_file_is_read_only_inside_an_allowed_folder(folder, tmp_path):
    inside, beside = tmp_path / "pictures", tmp_path / "pictures-private"
    for place in (inside / "deep", beside):
        place.mkdir(parents=True)
        (place / "a b.jpg").write_bytes(FILE)
    good, secret = inside / "deep/a b.jpg", beside / "a b.jpg"
    for link, target in {"near": good, "far": secret, "door": beside, "../alias": inside}.items():
        (inside / link).symlink_to(target)
    os.mkfifo(inside / "pipe")
    (inside / "large").write_bytes(bytes(2**20 + 1))
    flags = {"allowed_local_media_path": [tmp_path / "alias"], "media_url_max_file_size_mb": 1}
    server = front_end(folder, **flags)

    for source in (good, good.as_uri(), inside / "near", tmp_path / "alias/deep/a b.jpg"):
        assert await loads(server, str(source))
    outside = [secret, beside / "missing", inside / "far", inside / "door/a b.jpg", f"{good}\0"]
    outside += [f"{inside}/../pictures-private/a b.jpg", f"{inside.as_uri()}/%2e%2e/{beside.name}"]
    (message,) = {await refusal(server, str(source)) for source in outside}
    assert "--allowed-local-media-path" in message
    assert await refusal(front_end(folder), str(good)) == message
    for name, words in {
        "pipe": "regular",
        "": "regular",
        "no": "No such",
        "large": "bytes",
    }.items():
        assert words in await refusal(server, f"{inside}/{name}")


async def test_a_link_that_appears_after_the_check_is_not_followed(folder, tmp_path, monkeypatch):
    (inside := tmp_path / "pictures").mkdir()
    (tmp_path / "secret.jpg").write_bytes(FILE)
    (inside / "door").symlink_to(tmp_path)
    server = front_end(folder, allowed_local_media_path=inside)
    monkeypatch.setattr(os.path, "realpath", str)  # as if `door` had still been a folder
    assert "cannot be read" in await refusal(server, f"{inside}/door/secret.jpg")


@pytest.fixture
async def host():
    """A web server on loopback, which also answers to `localhost`."""
    paths = []

    async def answer(request):
        paths.append(request.path)
        if request.path == "/picture":
            return web.Response(body=FILE)
        if request.path in ("/go", "/loop"):
            raise web.HTTPFound(request.query.get("to", "/loop"))
        if request.path == "/large":
            return web.Response(body=bytes(2**20 + 1))
        if request.path not in ("/endless", "/slow"):
            raise web.HTTPNotFound(text="the host's own words")
        await (reply := web.StreamResponse()).prepare(request)
        while True:
            await reply.write(bytes(2**16 if request.path == "/endless" else 1))
            await asyncio.sleep(0.001)

    runner = web.ServerRunner(web.Server(answer, handler_cancellation=True))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    port = runner.addresses[0][1]
    yield SimpleNamespace(
        url=f"http://127.0.0.1:{port}", name=f"http://localhost:{port}", paths=paths
    )
    await runner.cleanup()


async def test_no_host_is_called_unless_it_is_allowed(folder, host):
    for flags in (
        {},
        {"allow_private_media_hosts": True},
        {"allowed_media_domains": "*.localhost"},
    ):
        for url in (host.url, host.name):
            assert "--allowed-media-domains" in await refusal(front_end(folder, **flags), url)
    for domains, url in [("*", host.url), ("*", host.name), ("localhost", host.name)]:
        server = front_end(folder, allowed_media_domains=domains)
        assert "--allow-private-media-hosts" in await refusal(server, f"{url}/picture")
    assert host.paths == []

    assert await loads(front_end(folder, allowed_media_domains="127.0.0.1"), f"{host.url}/picture")
    server = front_end(folder, allowed_media_domains="LocalHost", allow_private_media_hosts=True)
    assert await loads(server, f"{host.name}/picture")


async def test_each_redirect_is_checked(folder, host, tmp_path):
    (file := tmp_path / "a.jpg").write_bytes(FILE)
    server = front_end(folder, allowed_media_domains="127.0.0.1", allowed_local_media_path=tmp_path)
    for target in (f"{host.name}/picture", file.as_uri()):
        assert "redirects to another" in await refusal(server, f"{host.url}/go?to={target}")
    disguised = host.name.replace("//", "//127.0.0.1@")
    assert "--allowed-media-domains" in await refusal(server, f"{disguised}/picture")
    assert "/picture" not in host.paths
    assert "more than 5 times" in await refusal(server, f"{host.url}/loop")
    assert await loads(server, f"{host.url}/go?to=/picture")


async def test_a_download_is_bounded_in_bytes_and_time(folder, host, monkeypatch):
    server = front_end(folder, allowed_media_domains="127.0.0.1", media_url_max_file_size_mb=1)
    for path in ("large", "endless"):
        assert "--media-url-max-file-size-mb" in await refusal(server, f"{host.url}/{path}")
    assert (await refusal(server, f"{host.url}/missing")).endswith("with status 404.")
    assert "not valid" in await refusal(server, "http://[127.0.0.1/")
    small = front_end(folder, allowed_media_domains="127.0.0.1", front_end_memory="1Mi")
    with pytest.raises(BadRequest, match="--front-end-memory"):
        await request_of(small, [f"{host.url}/endless"])
    monkeypatch.setattr(download, "TIMEOUT_S", 0.05)
    assert "took more than" in await refusal(server, f"{host.url}/slow")
    assert server.service.account.memory.used == small.service.account.memory.used == 0


def test_which_names_are_listed_and_which_addresses_are_public():
    domains = ("example.com", "*.example.org", "[::1]")
    listed = ["Example.COM.", "a.example.org", "a.b.example.org", "::1"]
    others = ["a.example.com", "example.com.test", "example.org", "badexample.org"]
    assert [name for name in listed + others if download.is_listed(name, domains)] == listed
    public = ["11.0.0.1", "2600::1", "::ffff:11.0.0.1", "64:ff9b::b00:1"]
    private = ["127.0.0.9", "10.0.0.1", "169.254.0.1", "100.64.0.1", "0.0.0.0", "224.0.0.1", "::1"]
    private += ["::", "fd00::1", "fe80::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::"]
    assert list(filter(download.is_public, public + private)) == public


@pytest.fixture
def decoded(monkeypatch):
    """The sizes of the pictures that were decoded. One that is 13 wide waits for `go_on`."""
    spy, as_seen = SimpleNamespace(sizes=[], go_on=threading.Event()), pixels.as_seen

    def watched(picture, field):
        assert threading.current_thread() is not threading.main_thread()
        spy.sizes.append(picture.size)
        assert picture.width != 13 or spy.go_on.wait(60)
        return as_seen(picture, field)

    monkeypatch.setattr(pixels, "as_seen", watched)
    yield spy
    spy.go_on.set()


async def test_too_many_pictures_are_refused_before_any_is_decoded(folder, decoded):
    server = front_end(folder, limit_mm_data_per_request={"image": 2})
    with pytest.raises(BadRequest, match=r"content\[2\].*may have 2 pictures.*has 3"):
        await request_of(server, FILE, FILE, FILE)
    texts = ["<|image_pad|>" * 2] * (limits.MAX_BATCH_IMAGES // 2 + 1)
    with pytest.raises(BadRequest, match="A batch may have"):
        await requests_of(server, Generate, text=texts, image_data=[["", ""]] * len(texts))
    assert decoded.sizes == []


async def test_decoding_stops_once_the_pictures_pass_the_context(folder, decoded):
    with pytest.raises(ContextOverflow, match=r"content\[1\].*128 tokens"):
        await request_of(front_end(folder, context=100), *(noise(32, 32, n) for n in range(9)))
    assert len(decoded.sizes) == 2


async def test_a_tenant_decodes_a_picture_once_while_its_share_of_the_cache_holds_it(
    folder, decoded
):
    server = front_end(folder, front_end_memory="1Mi", **TENANTS)  # a share holds 18 of these
    first, *others = (noise(32, 32, seed) for seed in range(21))

    async def decodes(tenant, *pictures):
        before = len(decoded.sizes)
        await request_of(server, *pictures, tenant=tenant)
        return len(decoded.sizes) - before

    assert await decodes("a", first, first) == 1
    assert await decodes("a", [in_base64(first)]) == 0
    assert await decodes("b", first) == 1  # Its speed would tell what another has sent.
    assert await decodes("b", *others) == 20
    assert (await decodes("a", first), await decodes("b", first)) == (0, 1)


async def test_a_tenants_slow_pictures_delay_no_other(folder, decoded):
    server = front_end(folder, **TENANTS)
    slow = [asyncio.create_task(request_of(server, noise(13, n), tenant="a")) for n in range(1, 40)]
    await asyncio.to_thread(wait_until, lambda: decoded.sizes)
    assert (await request_of(server, FILE, tenant="b")).images
    assert not any(task.done() for task in slow)
    for task in slow:  # Their clients hang up.
        task.cancel()
    await asyncio.wait(slow)
    decoded.go_on.set()
    await request_of(server, FILE, tenant="a")
    assert len(decoded.sizes) <= 4
    assert server.service.account.memory.used == 0


async def test_pictures_count_against_the_front_ends_memory(folder):
    server = front_end(folder, context=99999, front_end_memory="1Mi")
    account, urls = server.service.account, [data_url(noise(32, 32, n)) for n in range(200)]
    with pytest.raises(BadRequest, match="pictures need more than"):
        await requests_of(server, Generate, text=["<|image_pad|>"] * 200, image_data=urls)
    with account.for_images("") as others:
        others.add(account.memory.limit - 100)
        with pytest.raises(Overloaded):
            await request_of(server, FILE)
    assert account.memory.used == 0
