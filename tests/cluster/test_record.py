"""Stored records and keys are a promise: the samples in records/ are never edited."""

from pathlib import Path

import pytest

from pyxfer.metadata._location import parse
from pyxfer.metadata._record import NewerRecordError, Record

SAMPLES = (Path(__file__).parent / "records/version-1.jsonl").read_bytes().splitlines()
LATER = (Path(__file__).parent / "records/version-1-labels.jsonl").read_bytes().splitlines()
MEANINGS = [
    Record("decode-0", "10.0.0.5:40123", 2**64 - 1),
    Record('décode "1"/a', "[fd00::5]:7000", 1),
    Record("décode", "host.example:1", 42),
]


def test_recorded_samples_decode():
    assert [Record.decode(sample) for sample in SAMPLES] == MEANINGS


def test_records_are_written_as_recorded():
    assert [record.encode() for record in MEANINGS[:2]] == SAMPLES[:2]


def test_later_members_are_optional_and_cannot_spoil_a_record():
    record = Record("a", "h:1", 1, {"role": "décode"}, True, "1.1.0")
    assert record.encode() == LATER[0] and Record.decode(LATER[0]) == record
    assert Record.decode(LATER[1]) == Record("a", "h:1", 1, {"b": "c"})


def test_keys_are_as_specified():
    assert parse("h").key("decode-0") == "pyxfer/default/rpc_meta/decode-0"
    assert parse("h?namespace=a/b").key("é */:") == "pyxfer/a%2Fb/rpc_meta/%C3%A9%20%2A%2F%3A"


def test_a_later_version_asks_for_an_upgrade():
    with pytest.raises(NewerRecordError, match="upgrade"):
        Record.decode(b'{"version":2}')


@pytest.mark.parametrize(
    "data",
    [b"", b"\xff", b"[]", b"[" * 60000, b'{"version":1}', SAMPLES[1].replace(b'"1"}', b'"-1"}')],
    ids=range(6),
)
def test_anything_else_is_no_record(data):
    with pytest.raises(ValueError, match="no pyxfer record"):
        Record.decode(data)


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("etcd://a:1,b:2", "etcd://a:1,b:2"),
        (" ETCD://a:1 , b;[::1]:3,\r\n", "etcd://a:1,b:2379,[::1]:3"),
        ("etcd://a:1,etcd://b:2/", "etcd://a:1,b:2"),
        ("etcd://http://a:1,http://b:2", "etcd://a:1,b:2"),
        ("10.0.0.1:2379", "etcd://10.0.0.1:2379"),
        ("etcds://u:p@a", "etcds://a:2379"),
        ("redis://a", "redis://a:6379/0"),
        ("rediss://:p@a:1/3/", "rediss://a:1/3"),
        ("http://a:8080/metadata", "http://a:8080/metadata"),
        ("http://a:8080", "http://a:8080/metadata"),
        ("https://a/b/c?Namespace=x&", "https://a:443/b/c"),
    ],
)
def test_connection_strings(text, meaning):
    assert str(parse(text)) == meaning


@pytest.mark.parametrize("password", [",p@s/s:w?rd#", "%2Cp%40s%2Fs:w%3Frd%23"])
def test_a_password_may_be_escaped_or_not(password):
    location = parse(f"redis://me:{password}@host")
    assert (location.user, location.password) == ("me", ",p@s/s:w?rd#")


def test_mooncakes_variables_fill_in_what_the_string_leaves_out(monkeypatch):
    given = {"REDIS_PASSWORD": "p", "REDIS_DB_INDEX": " 2", "METADATA_CLUSTER_ID": "c/"}
    for name, value in given.items():
        monkeypatch.setenv(f"MC_{name}", value)
    filled, whole = parse("redis://a"), parse("redis://:q@a/1?namespace=d")
    assert (filled.password, filled.path, filled.namespace) == ("p", "/2", "c")
    assert (whole.password, whole.path, whole.namespace) == ("q", "/1", "d")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("zookeeper://u:hunter2@a", "etcd, etcds, redis"),
        ("etcd://u:hunter2@", "no host"),
        ("etcd://u:hunter2", "host:port"),
        ("etcd://a:99999", "host:port"),
        ("etcd://::1", "IPv6"),
        ("etcd://a/cluster", "namespace=NAME"),
        ("etcd://https://a:1", "another scheme"),
        ("http://h/metadata?namespace=team@prod", "%40"),
        ("etcd://u:hunter2@a,u:hunter2@b", "one login"),
        ("redis://a,b", "one host"),
        ("redis://a/first", "number"),
        ("http://a?password=hunter2", "no option 'password'"),
        ("etcd://a?ca_file=x", "etcds://"),
        ("etcds://a?ca_file=/missing", "cannot be read"),
    ],
)
def test_a_bad_string_is_explained_without_its_password(text, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        parse(text)
    assert "hunter2" not in str(caught.value)
