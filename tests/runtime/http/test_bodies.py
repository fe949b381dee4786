import gzip
import json
import tracemalloc

import pytest

import s1rt
from s1rt.runtime.families.vela.planner import VelaApi
from s1rt.runtime.http.bodies import decode, zstd
from tests.support.servers import begin_post, serving, status_on
from tests.support.traffic import request_for

ROUTE = "/v1/systemone"
each_encoding = pytest.mark.parametrize(
    ("encoding", "compress"), [("gzip", gzip.compress), ("zstd", zstd.compress)]
)


@each_encoding
def test_a_compressed_body_gets_the_same_answer_in_one_frame_or_two(vela, vela_model, encoding, compress):
    raw = json.dumps(request_for(vela_model)).encode()
    for body in (compress(raw), compress(raw[:9]) + compress(raw[9:])):
        reply = vela.post(ROUTE, content=body, headers={"content-encoding": encoding.upper()})
        assert reply.json() == vela_model.system_one_request(request_for(vela_model))


@each_encoding
def test_damaged_compression_is_a_400(vela, encoding, compress):
    whole = compress(b"{}")
    for body in (b"", b"{}", whole[:-1], whole + b"more", whole * 1000):
        assert vela.post(ROUTE, content=body, headers={"content-encoding": encoding}).status_code == 400


@each_encoding
def test_decoding_stops_at_the_limit(encoding, compress):
    assert decode(compress(bytes(1000)), encoding, 1000) == bytes(1000)
    for body in (compress(bytes(1000)) + compress(b"x"), compress(bytes(2**24))):
        tracemalloc.start()
        with pytest.raises(s1rt.RequestError) as refusal:
            decode(body, encoding, 1000)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert refusal.value.status == 413 and peak < 2**21


def test_a_body_over_the_limit_is_a_413_however_it_is_sent(vela):
    large = b" " * (VelaApi.max_body_bytes + 1)
    assert status_on(begin_post(vela, b"", length=len(large))) == 413
    chunked = vela.post(ROUTE, content=iter([large]))
    compressed = vela.post(ROUTE, content=zstd.compress(large), headers={"content-encoding": "zstd"})
    for reply in (chunked, compressed):
        assert (reply.status_code, reply.json()["detail"][0]["type"]) == (413, "too_long")


def test_multipart_and_unknown_encodings_are_told_what_to_send(vela):
    for reply in (
        vela.post(ROUTE, files={"request": b"{}"}),
        vela.post(ROUTE, headers={"content-encoding": "br"}),
    ):
        assert reply.status_code == 415 and "Send " in reply.json()["detail"]


def test_a_stalled_body_times_out(vela_model):
    with serving(s1rt.create_app(vela_model, body_timeout=0.05)) as client:
        assert status_on(begin_post(client, b"{", length=100)) == 408
