import dataclasses
import inspect
import math
import typing
from types import SimpleNamespace

import pytest

from coordinator import GroupSpec, Hosts, Ray, SpecError, Supervisor, Timeouts
from coordinator.model.durations import seconds
from coordinator.service.config import schema
from coordinator.service.config.settings import load
from coordinator.service.worker import Misconfigured, unquote

TEXT = """\
worker = "engine:Model"  # für später
[worker_args]
name = "4"
[group]
tensor_parallel = 4
[group.timeouts]
call = 30
"""


@pytest.fixture
def read(tmp_path):
    (tmp_path / "engine.py").write_text("raise SystemExit('imported')\nclass Model: ...")

    def read(text, **overrides):
        data = text if isinstance(text, bytes) else text.encode()
        (tmp_path / "service.toml").write_bytes(data)
        return load(tmp_path / "service.toml", overrides)

    return read


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        f"\ufeff{TEXT}".encode("utf-16-be"),
        TEXT.encode("utf-32"),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("= 4", '= "4"').replace("= 30", '= "30"'),
        TEXT.replace("= 4", '= " 4 "').replace("= 30", '= "30s"'),
        TEXT.replace("= 4", "= 4.0").replace("= 30", '= "0.5 MIN"'),
    ],
    ids=range(9),
)
def test_a_file_means_the_same_however_it_was_saved(read, data):
    settings = read(data)
    assert settings.spec == GroupSpec(tensor_parallel=4, timeouts=Timeouts(call=30))
    assert settings.worker.arguments == {"name": "4"}


@pytest.mark.parametrize(
    ("text", "value"), [("250ms", 0.25), ("1h 30m", 5400), ("2m30s", 150), ("inf", math.inf)]
)
def test_lengths_of_time_take_units(text, value):
    assert seconds(text) == value


@pytest.mark.parametrize(
    "text", ["", "s", "1m30", "1,5s", "-3s", -3, "nan", True, "1:30", "3 ages"]
)
def test_a_doubtful_length_of_time_is_refused(text):
    with pytest.raises(ValueError, match="length of time"):
        seconds(text)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("group.tensor_paralel = 2", "'group.tensor_paralel' (did you mean 'tensor_parallel'?)"),
        ("group.World-Size = 2", "(did you mean 'world_size'?)"),
        ("[grup]", "unknown key 'grup' (did you mean 'group'?)"),
        ("port = 80", "unknown key 'port' (it belongs in [http])"),
        ("[timeouts]", "(it belongs in [group])"),
        ("log.zzz = 1", "(known here: format, level)"),
        ("group = 4", "group must be a table, not 4"),
        ("group.world_size = true", "group.world_size must be a number, not True"),
        ("group.world_size = 2.5", "group.world_size must be a whole number, not 2.5"),
        ("group.world_size = 0", "[group] world_size must be a whole number from 1"),
        ("group = {world_size = 3, tensor_parallel = 2}", "world_size is 3, but"),
        ('group.device = "gpu"', "device must be one of"),
        ('group.timeouts.call = "soon"', "group.timeouts.call must be a length of time"),
        ("group.timeouts.phases.workr = 3", "(did you mean 'worker'?)"),
        ("group.env.DEBUG = true", "group.env.DEBUG must be text in quotes"),
        ("http.port = 70000", "http.port must be less than or equal to 65535"),
        ('http.max_body = "big"', "http.max_body must be a size"),
        ('http.host = "0.0.0.0"', "needs a token"),
        ('http.host = "::"', "needs a token"),
        ('http.token_file = "absent"', "absent: No such file"),
        ('http.token_file = "engine.py"', "must hold one token"),
        ('http.recover = ["ValueErorr"]', "(did you mean 'ValueError'?)"),
        ('http.recover = ["engin:Oops"]', "there is no module 'engin'"),
        ("http.reply_from = 1\ngroup.world_size = 1", "http.reply_from must be a whole number"),
        ("restart.max_restarts = -1", "restart.max_restarts must be a whole number"),
        ('restart.backoff = "inf"', "backoff must be finite"),
        ('launcher.address = "auto"', 'address is for kind = "ray"'),
        ('launcher = {kind = "ray", address = "head"}', "address must be 'host:port'"),
        ("[group.timeouts]\ncall = 30s", "line 3, column 10); text needs quotes"),
        ("[group]\ndevice = \u201ccpu\u201d", "curly quotes"),
        ("[group]\nworld_size: 2", "write key = value"),
        ('launcher.preload = ["json", "engin"]', "preload: there is no module 'engin'"),
        ("```", "Markdown fences"),
        ('worker = "again"', "set twice"),
        ("a = 1\nb = 2", "2 mistakes"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_its_fix(read, line, complaint):
    with pytest.raises(SpecError, match=r"service\.toml") as caught:
        read(f'worker = "engine:Model"\n{line}\n')
    assert complaint in str(caught.value)


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"", "worker is missing"),
        (b'[http]\nworker = "engine:Model"', "it belongs above the first"),
        (b'worker = "engine.Model"', "package.module:Name"),
        (b'worker = "engine.py:Model"', "as for an import"),
        (b'worker = "json.decodr:X"', "'json' has no module 'decodr' .did you mean 'decoder'"),
        (TEXT.encode("cp1252"), "line 1: not UTF-8"),
        (b'worker = "engine:Model"\0', "not valid TOML"),
    ],
    ids=range(7),
)
def test_a_file_without_a_usable_worker_is_refused(read, data, complaint):
    with pytest.raises(SpecError, match=complaint):
        read(data)


def test_every_form_that_the_manual_gives_a_value_is_taken(read):
    settings = read("""
        worker = "engine:Model"
        [group]
        world_size = "2"
        seed = "7"
        dtype = "bfloat16"
        custom_all_reduce = "off"
        share_gpus = true
        env.DEBUG = "1"
        timeouts = {call = "1h30m", stall = "inf", grace = "2.5", phases.worker = 90}
        [launcher]
        kind = "ray"
        preload = ["transformers"]
        start_method = "spawn"
        resources_per_rank = {CPU = "0.5"}
        [http]
        host = "LOCALHOST"
        port = "0"
        methods = ["generate"]
        recover = ["KeyError", "engine:Oops"]
        max_body = "4MiB"
        client_timeout = "30s"
        [restart]
        max_restarts = "unlimited"
        [log]
        format = "json"
        level = "warning"
    """)
    timeouts = Timeouts(call=5400, grace=2.5, phases={"worker": 90})
    given = {"dtype": "bfloat16", "custom_all_reduce": "off", "env": {"DEBUG": "1"}}
    assert settings.spec == GroupSpec(2, seed=7, share_gpus=True, timeouts=timeouts, **given)
    assert settings.launcher.resources_per_rank == {"CPU": 0.5}
    assert (settings.config.http.port, settings.config.http.max_body) == (0, 4 << 20)
    assert settings.config.restart.max_restarts == math.inf
    assert read(f'{TEXT}[restart]\nmax_restarts = "5"').config.restart.max_restarts == 5


@pytest.mark.parametrize(
    ("loose", "exact"),
    [
        ('group.device = " CPU "', 'group.device = "cpu"'),
        ("group.custom_all_reduce = false", 'group.custom_all_reduce = "off"'),
        ("group.env.THREADS = 4", 'group.env.THREADS = "4"'),
        ('http.recover = "KeyError, OSError"', 'http.recover = ["KeyError", "OSError"]'),
        ('restart.max_restarts = "inf"', 'restart.max_restarts = "unlimited"'),
    ],
)
def test_a_spelling_that_any_release_has_taken_means_the_same_today(read, loose, exact):
    one, other = (read(f'worker = "engine:Model"\n{line}').config for line in (loose, exact))
    assert one == other


def test_a_worker_may_be_in_a_folder_without_an_init(read, tmp_path):
    (tmp_path / "models" / "big").mkdir(parents=True)
    (tmp_path / "models" / "big" / "one.py").touch()
    assert read('worker = "models.big.one:Model"').worker.reference == "models.big.one:Model"


def test_quoted_worker_arguments_take_the_type_that_the_worker_asks_for():
    def build(ctx, name: str, layers: int | None, eager: "bool", scale=1.0, size=1, **rest): ...

    texts = dict.fromkeys(["name", "layers", "scale", "other"], "4")
    given = texts | {"eager": "False", "size": "auto"}
    assert unquote(given, inspect.signature(build)) == given | {
        "layers": 4,
        "scale": 4.0,
        "eager": False,
    }
    with pytest.raises(SpecError, match=r"worker_args\.layers must be int, not 'many'"):
        unquote({"layers": "many"}, inspect.signature(build))


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (typing.Optional[int], 4),  # noqa: UP045
        ("Optional[int]", 4),
        ("None | int", 4),
        ("int|None", 4),
        (int | str, "4"),
        (list[int], "4"),
    ],
)
def test_an_optional_number_is_a_number_however_it_is_annotated(annotation, value):
    def build(ctx, layers: annotation): ...

    assert unquote({"layers": "4"}, inspect.signature(build)) == {"layers": value}


@pytest.mark.parametrize(
    ("module", "source", "complaint"),
    [
        ("misspelt", "class Modle: ...", r"misspelt:Model does not exist \(did you mean 'Modle'"),
        ("unfinished", "\nclass Model", r"can't be imported: .*unfinished\.py, line 2"),
    ],
)
def test_a_rank_takes_a_missing_or_unreadable_worker_for_a_mistake_that_no_restart_cures(
    read, tmp_path, monkeypatch, module, source, complaint
):
    (tmp_path / f"{module}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(Misconfigured, match=complaint):
        read(f'worker = "{module}:Model"').worker(SimpleNamespace(state={}))


def test_options_override_the_file_and_the_token_stays_out_of_sight(read, tmp_path):
    (tmp_path / "token").write_text("hunter2\n")
    http = {"host": "0.0.0.0", "port": None, "token_file": tmp_path / "token"}
    settings = read(f"{TEXT}[http]\nhost = 'localhost'\nport = 9", http=http)
    assert (settings.address, settings.config.http.port, settings.token) == (
        "0.0.0.0",
        9,
        "hunter2",
    )
    assert "hunter2" not in settings.describe() + repr(settings)


def test_the_file_has_a_key_for_each_of_the_librarys_settings():
    def names(kind):
        return {field.name for field in dataclasses.fields(kind) if field.init}

    assert set(schema.TimeoutsTable.model_fields) == names(Timeouts)
    assert set(schema.GroupTable.model_fields) == names(GroupSpec) - {"driver_rank"}
    assert set(schema.LauncherTable.model_fields) - {"kind"} == (
        names(Hosts) | names(Ray) - {"placement_group", "bundles"}
    )
    defaults = inspect.signature(Supervisor).parameters
    for name, value in schema.RestartTable().given().items():
        assert name == "max_restarts" or value == defaults[name].default
