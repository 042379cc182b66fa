"""Host lists, rank sets, times and file name patterns."""

import random
from contextlib import suppress

import pytest

from stepwire.schemas import hostlist, limits, ranks, times
from stepwire.schemas.errors import UsageError
from stepwire.schemas.ids import BATCH
from stepwire.schemas.jobs import JobFacts
from stepwire.schemas.patterns import expand_path, is_per_task
from stepwire.schemas.specs import FileRoute

FACTS = JobFacts(id=46, name="train", user="ann", attempt=2)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("n[1-2,4],gpu[08-10],login", "n1 n2 n4 gpu08 gpu09 gpu10 login"),
        ("r[1-2]c[1-2]-ib", "r1c1-ib r1c2-ib r2c1-ib r2c2-ib"),
        ("n3,n1 n3,,n[9-10]", "n3 n1 n3 n9 n10"),
        ("", ""),
    ],
)
def test_expand(text, names):
    assert hostlist.expand(text) == names.split()


@pytest.mark.parametrize(
    "text",
    [
        "n[1-99999999999]",
        "a[1-999]b[1-999]",
        f"n[{'9' * 5000}]",
        "n[١]",
        "n[2-1]",
        "n[1",
        "n1]",
        "n[[1]]",
        "n[]",
    ]
    + ["-n", "../x", "a;b", "n[1-65536],x", "n" * 256, "n" + "[1]" * 1000],
    ids=lambda text: text[:20],
)
def test_bad_host_lists(text):
    with pytest.raises(UsageError):
        hostlist.expand(text)


@pytest.mark.parametrize(
    "text",
    ["n1", "n[1-3,7],gpu[08-09]", "n[9-10]", "n[3,1,1]", "n[099-100]", "n[09,9]", "a,a,a1", "r1c[1-2],r2c1"],
)
def test_compress(text):
    assert hostlist.compress(hostlist.expand(text)) == text


def test_compress_is_undone_by_expand():
    rng = random.Random(1)
    for _ in range(2000):
        names = [rng.choice(["n", "n0", "a1b", ""]) + str(rng.randrange(12)) for _ in range(rng.randrange(8))]
        assert hostlist.expand(hostlist.compress(names)) == names


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_host_files(encoding):
    data = "\r\n# rack\r\nn[1-2] # two\r\n\r\n  n4*2".encode(encoding)
    assert hostlist.parse_host_file(data) == ["n1", "n2", "n4", "n4"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"n1\nn/2", "line 2"), (b"\n", "no host"), (b"n\0", "NUL"), (b"n[1-9]*9999", "65536")],
)
def test_bad_host_files(data, cause):
    with pytest.raises(UsageError, match=cause):
        hostlist.parse_host_file(data)


def test_natural_order():
    assert sorted(["n10", "n2", "a", "7"], key=hostlist.natural_key) == ["7", "a", "n2", "n10"]


def test_ranks_and_counts():
    assert ranks.parse_ranks("5,0,2-3,3-5") == [0, 2, 3, 4, 5]
    assert ranks.format_ranks(set(range(64)) - {7}) == "0-6,8-63"
    assert ranks.format_counts([2, 2, 2, 1]) == "2(x3),1"
    assert ranks.parse_counts("2(x3),1") == [2, 2, 2, 1]
    with pytest.raises(UsageError):
        ranks.parse_ranks(f"0-{limits.TASKS}")
    with pytest.raises(UsageError):
        ranks.parse_counts("1(x999999999)")


@pytest.mark.parametrize(
    ("text", "queued", "accounted"),
    [
        ("5", "5:00", "00:05:00"),
        ("0:10", "1:00", "00:01:00"),
        ("1:30:00", "1:30:00", "01:30:00"),
        ("2-3", "2-03:00:00", "2-03:00:00"),
        ("0-1:5", "1:05:00", "01:05:00"),
        ("1-02:03:04", "1-02:04:00", "1-02:04:00"),
        ("0", "UNLIMITED", "UNLIMITED"),
        ("infinite", "UNLIMITED", "UNLIMITED"),
    ],
)
def test_time_limits(text, queued, accounted):
    seconds = times.parse_time_limit(text)
    assert (times.format_duration(seconds), times.format_elapsed(seconds)) == (queued, accounted)


@pytest.mark.parametrize(
    ("pattern", "step", "path"),
    [
        (b"%j_%s_%J_%A_%t_%n_%N_%u_%x_%r_%%j", 1, b"/%j/46_1_46.1_46_3_1_n2_ann_train_2_%j"),
        (b"%5j_%3s_%4J_%03t_%20n_%z_%3x_%", 0, b"/%j/00046_000_0046.0_003_0000000001_%z_train_%"),
        (b"%S", 0, b"/%j/46"),
        (b"/o/%J_%3s_%a", BATCH, b"/o/46_batch_4294967294"),
        (b"a\\%j_%t\xff", 0, b"/%j/a%j_%t\xff"),
    ],
)
def test_patterns(pattern, step, path):
    route = FileRoute(pattern=pattern, base=b"/%j")
    assert expand_path(route, FACTS, step, task=3, node="n2", node_index=1) == path


@pytest.mark.parametrize(("name", "part"), [("..", b"__"), ("", b"_"), ("/etc/../x", b"_etc_.._x")])
def test_names_stay_in_their_folder(name, part):
    facts = JobFacts(id=1, name=name, user=name)
    route = FileRoute(pattern=b"%x/%u/%N", base=b"/out")
    assert expand_path(route, facts, 0, node=name) == b"/".join([b"/out", part, part, part])


def test_per_task_patterns():
    patterns = [b"%t", b"%3n", b"%N", b"%%t", b"%j", b"\\%t"]
    assert [is_per_task(FileRoute(pattern=pattern)) for pattern in patterns] == [True] * 3 + [False] * 3
    assert not is_per_task(FileRoute(pattern=b"%t", literal=True))


@pytest.mark.parametrize(
    "parse",
    [
        hostlist.expand,
        lambda text: hostlist.parse_host_file(text.encode(errors="surrogateescape")),
        ranks.parse_ranks,
        ranks.parse_counts,
        times.parse_time_limit,
        lambda text: expand_path(FileRoute(pattern=text.encode(errors="surrogateescape")), FACTS, 0),
    ],
)
def test_fuzz(parse):
    rng = random.Random(2)
    pieces = [*"nt019[],-:%*#\\ \n\0²٣\udcff\udcfe", "(x", ")", "9" * 17, "9" * 5000, "[1-9]"]
    for _ in range(3000):
        with suppress(UsageError):
            parse("".join(rng.choices(pieces, k=rng.randrange(9))))


@pytest.mark.parametrize(
    "details",
    [
        "  slots=4",
        "\tslots = 4 max-slots=8 # big",
        " cpu=2",
        ":4",
        ":4:binding=0",
        " 4",
        " 4 all.q@a UNDEFINED",
    ],
)
def test_host_files_of_other_launchers(details):
    assert hostlist.parse_host_file(f"a-1{details}\r\nb[1-2]{details}\n".encode()) == ["a-1", "b1", "b2"]
