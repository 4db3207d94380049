"""`falkor simulate`, its files, the example and the docs."""

import codecs
import csv
import json
import math
import re
import runpy

import pytest
from click.testing import CliRunner
from matplotlib.figure import Figure

from falkor_torch.cli.simulate import simulate
from falkor_torch.errors import ArgumentError
from falkor_torch.schemes import Total
from falkor_torch.simulator import PROTOCOLS, read_latencies
from falkor_torch.simulator.sweep import Sweep
from falkor_torch.simulator.sweep_file import read_sweep
from tests.tools import ROOT

SMALL = "protocol: [plain, bell]\nclients: [4, 20]\nlength: 1e1\n"
EXAMPLE = ROOT / "examples/own_protocol.py"


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(content, name="sweep.yaml"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def command(*arguments):
    return CliRunner().invoke(simulate, list(map(str, arguments)), catch_exceptions=False)


def test_a_sweep_writes_its_table_and_plot(write):
    write("rtt_ms\n200\n", "pings.csv")
    extra = "dropped: 5%\nrepeats: 2\nlatency_table: pings.csv\nlatency_ms: 900\n"
    done = command(write(SMALL + extra), "--json", "--set", "protocol=[plain, bell, mkhe_v2]")
    assert done.exit_code == 0
    assert "[12/12] mkhe_v2, clients 20" in done.stderr
    with open("results/sweep.csv") as file:
        rows = list(csv.DictReader(file))
    assert {row["outcome"] for row in rows} == {"ok"}
    assert [int(row["counted"]) for row in rows[::2]] == [4, 19, 4, 19, 4, 20]
    assert [int(float(row["seconds"])) for row in rows[:8:2]] == [1, 1, 7, 7]
    assert [row["seconds"] for row in json.loads(done.stdout.splitlines()[-1])] == [
        float(row["seconds"]) for row in rows
    ]
    with open("results/sweep.png", "rb") as file:
        assert file.read(4) == b"\x89PNG"


def test_runs_that_fail_are_rows_too(write):
    done = command(
        write("protocol: bonawitz\nclients: 10\nlength: 1\ndropped: .8\ndropout_rate: [.1, .6]")
    )
    assert done.exit_code == 1
    assert re.search("aborted: .*refused: .*no run gave a sum", done.stderr, re.DOTALL)


def test_the_dropout_rate_follows_those_dropped_unless_it_is_given(write):
    sweep = write("protocol: bell\nclients: 10\nlength: 1\ndropped: [0, 30%]")
    rows = [(r["dropout_rate"], r["counted"]) for r in read_sweep(sweep, PROTOCOLS).run()]
    assert rows == [(0.05, 10), (0.3, 7)]
    points = read_sweep(sweep, PROTOCOLS, ["dropout_rate: 10%"]).points()
    assert [point.dropout_rate for point in points] == [0.1, 0.1]


def test_a_plugin_with_a_wrong_sum_is_caught(write):
    plugin = """
from falkor_torch.schemes.plain import Plain
class Halves(Plain):
    def client(self, me, values):
        return super().client(me, values // 2)
PROTOCOLS = {"halves": Halves}
"""
    done = command(
        write("{protocol: halves, clients: 3, length: 4}"), "--plugin", write(plugin, "p.py")
    )
    assert (done.exit_code, "a run gave a wrong sum" in done.stderr) == (1, True)
    assert "must define PROTOCOLS" in command("sweep.yaml", "--plugin", write("", "p.py")).stderr
    twice = ["--plugin", write(plugin, "p.py")] * 2
    assert "'halves' is taken" in command("sweep.yaml", *twice).stderr


def test_a_plugins_names_stay_text(write, monkeypatch):
    names = ["=1+1", "+a", "-a", "@a", r"$\unknown$", "_hidden", "[/bold] :smile:"]
    plugin = "from falkor_torch.schemes.plain import Plain\nPROTOCOLS = dict.fromkeys({}, Plain)"
    sweep = write(json.dumps({"protocol": names, "clients": 3, "length": 4}))
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: figures.append(f) or save(f, *a, **k))
    done = command(sweep, "--json", "--plugin", write(plugin.format(names), "p.py"))
    with open("results/sweep.csv") as file:
        cells = [row["protocol"] for row in csv.DictReader(file)]
    assert cells == ["'=1+1", "'+a", "'-a", "'@a", *names[4:]]
    assert [row["protocol"] for row in json.loads(done.stdout.splitlines()[-1])] == names
    assert re.findall(r"\[\d/7\] (.*): ", done.stderr) == names
    assert [text.get_text() for text in figures[0].legends[0].get_texts()] == names
    for name in (3, "\x1b[2J", "a\nb"):
        refused = command(sweep, "--plugin", write(plugin.format([name]), "p.py"))
        assert "with printable text" in refused.stderr


def test_parties_that_disagree_are_a_wrong_sum_and_the_sweep_goes_on():
    class Disagrees(PROTOCOLS["plain"]):
        def client(self, me, values):
            yield from super().client(me, values)
            return Total(values, [me.id])

    sweep = Sweep({"protocol": ["own"], "clients": [3, 4], "length": [2]}, {"own": Disagrees})
    assert [row["outcome"] for row in sweep.run()] == ["wrong sum"] * 2


def test_an_override_without_a_value_is_named(write):
    assert "write FIELD=VALUE, not 'clients'" in command(write(SMALL), "--set", "clients").stderr


def test_results_never_replace_the_latency_table(write):
    table = write("rtt_ms\n1\n", "sweep.csv")
    assert command(write(SMALL + "latency_table: sweep.csv"), "--out", ".").exit_code == 1
    assert table.read_text() == "rtt_ms\n1\n"


def test_the_grid_leaves_out_what_is_excluded_or_has_no_such_form(write):
    more = (
        "active_server: [no, Yes]\nexclude: {protocol: bell, clients: 20}\nserver_mbps: unlimited"
    )
    points = read_sweep(write(SMALL + more), PROTOCOLS).points()
    assert [(p.protocol, p.clients, p.active_server) for p in points] == [
        ("plain", 4, False),
        ("plain", 20, False),
        ("bell", 4, False),
        ("bell", 4, True),
    ]
    assert {(p.length, p.server_mbps) for p in points} == {(10, math.inf)}


@pytest.mark.parametrize(
    "saved", [codecs.BOM_UTF8 + SMALL.encode(), SMALL.encode("utf-16"), SMALL.replace("\n", "\r\n")]
)
def test_a_file_from_windows_reads_the_same(write, saved):
    assert read_sweep(write(saved), PROTOCOLS) == read_sweep(write(SMALL), PROTOCOLS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SMALL + "repeat: 3", "line 4: .*'repeat' is unknown; did you mean 'repeats'"),
        (SMALL + "clients: 5", "line 4: clients is given twice"),
        (SMALL.replace("bell", "Bel"), "line 1: protocol: .*did you mean 'bell'"),
        (SMALL.replace("20", "1"), "line 2: clients: '1' is not a whole number from 2"),
        (SMALL.replace("20", "2.5"), "line 2: clients"),
        (SMALL.replace("20", "2.000"), "line 2: clients: .* ambiguous"),
        (SMALL.replace("1e1", "1,000"), "line 3: length"),
        (SMALL.replace("1e1", "[]"), "line 3: length is an empty list"),
        (SMALL.replace("1e1", "[[1]]"), "line 3: length: expected a single value"),
        (SMALL.replace("1e1", ""), "line 3: length has no value"),
        (SMALL.replace("1e1", "2e8"), "clients times length"),
        (SMALL.replace("length", "#"), "'length' is missing"),
        (SMALL + "latency_ms: [1,000]", "latency_ms: .*no comma"),
        (SMALL + "latency_ms: 10 ms", "latency_ms: .*bare number"),
        (SMALL + "dropped: 5", "dropped: .*0.05 or 5%"),
        (SMALL + "client_mbps: nan", "client_mbps"),
        (SMALL + "active_server: maybe", "active_server"),
        (SMALL + "exclude: [bell]", "line 4: expected fields"),
        (SMALL + "exclude: {length: 10}", "nothing to run"),
        (SMALL + "latency_table: nowhere.csv", "latency_table: cannot read"),
        (SMALL + "latency_column: ping", "needs a latency_table"),
        (SMALL + "\trounds: 2", r"(?s)not valid YAML.*line 4"),
        ("# café".encode("cp1252"), "UTF-8"),
        ("", "is empty"),
        pytest.param("- " * 5000, "nested too deeply", id="deep"),
    ],
)
def test_a_mistake_is_named(write, text, message):
    with pytest.raises(ArgumentError, match=message):
        read_sweep(write(text), PROTOCOLS)


@pytest.mark.parametrize(
    "text",
    [
        "city,rtt_ms\nOslo,20\nLima,300.0\n",
        '\ufeffRTT_ms , city\r\n\r\n20,"Oslo; N"\r\n,\r\n 3e2,Lima',
        'city,rtt_ms\n"Oslo, ""N""","20"\nLima,300\n',
        "rtt_ms\r20\r300\r",
    ],
)
def test_a_table_of_round_trips_gives_one_way_seconds(write, text):
    assert read_latencies(write(text, "t.csv")) == [0.01, 0.15]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ping\n1", "line 1 is 'ping', and has no column 'rtt_ms'"),
        ("", "has no column"),
        ("city;rtt_ms\nOslo;12,5", "line 1 is 'city;rtt_ms'.* commas between"),
        ("city\trtt_ms\nOslo\t12", "commas between"),
        ('"city";"rtt_ms"\n"Oslo";12', "line 1 is not valid CSV.* commas between"),
        ("Pings\nrtt_ms\n1", "line 1 is 'Pings'.* header first"),
        ("city,rtt_ms\n1", "line 2 has 1 cells"),
        ("city,rtt_ms\nOslo,", "line 2: rtt_ms is ''"),
        ("rtt_ms\nnan", "line 2: rtt_ms is 'nan'"),
        ("rtt_ms\n", "no measurement"),
        ("rtt_ms\n1\n12,5", "line 3 has 2 cells"),
        ('a,rtt_ms\n1,"12,5"', "line 2: rtt_ms is '12,5'"),
        ("rtt_ms\n-1", "line 2"),
        ("city,rtt_ms\nOslo,1\nTotal,1", "line 3 looks like a summary"),
        ('rtt_ms,note\n1,a\n\n2,"slow\n3,b\n', "line 4 is not valid CSV"),
        ('rtt_ms,note\n1,"slow\n2,a\n3,"fast"', "line 2 is not valid CSV"),
        ('rtt_ms,note\n1,"slow\n2,a\n3,cable 5"\n4,b', "line 2 is not valid CSV"),
        ('rtt_ms\n"1\n2"', "line 2 is not valid CSV"),
        ("rtt_ms,rtt_ms\n1,2", "twice"),
        ("rtt_ms\n1".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_mistake_in_a_table_is_named(write, text, message):
    with pytest.raises(ArgumentError, match=message):
        read_latencies(write(text, "t.csv"))


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/sweeps/*.yaml")), ids=lambda p: p.stem)
def test_the_shipped_sweeps_are_valid(path):
    sweep = read_sweep(path, PROTOCOLS)
    assert 0 < len(sweep.shortened().points()) <= len(sweep.points())


def test_the_code_in_the_docs_runs(write):
    page = (ROOT / "docs/simulator.md").read_text()
    write(*re.findall(r"```csv\n(.*?)```", page, re.DOTALL), "pings.csv")
    names = {"__name__": "docs"}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["report"].seconds > 0
    (sweep,) = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    assert read_sweep(write(sweep), PROTOCOLS).points()


def test_the_example_protocol_is_short_and_exact():
    assert len(EXAMPLE.read_text().splitlines()) < 100
    done = CliRunner().invoke(runpy.run_path(str(EXAMPLE))["main"], ["--quick", "--json"])
    assert [each["exact"] for each in json.loads(done.stdout.splitlines()[-1]).values()] == [
        True
    ] * 3
