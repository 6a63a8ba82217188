import json

import pytest

from sandboxd.apps.batch.jobs import Defaults, read_jobs
from sandboxd.apps.batch.rows import MAX_LINE_CHARACTERS, BadLinesError
from sandboxd.policy.units import seconds
from sandboxd_client import InvalidRequestError, LimitError

JOB = {"id": "a", "workspace": ".", "command": "true"}


def line(**changes):
    return json.dumps(JOB | changes, ensure_ascii=False)


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", default=None):
        (tmp_path / "jobs.jsonl").write_bytes(text.encode(encoding))
        return read_jobs(str(tmp_path / "jobs.jsonl"), Defaults(default), seconds)

    return read


def test_bad_lines_are_reported_by_number_before_anything_runs(batch, scene):
    file = scene.root / "jobs.jsonl"
    file.write_text("\n".join([line(), "", "{", line(id="b", mode="full-access"), line()]))

    done = batch.again()

    assert done.returncode == 125
    assert f"{file}, line 3: it is not JSON" in done.stderr
    assert "line 4: unknown key 'mode'" in done.stderr
    assert "line 5: the id 'a' is on line 1 too" in done.stderr
    assert not batch.out.exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[1]", "not a JSON object"),
        ("[" * 100_000, "nested"),
        (line(id=None), "id is missing"),
        (line(id=True), "id must be text"),
        (line(id="x" * 1001), "longer than 1,000"),
        (json.dumps(JOB | {"id": "\ud800"}), "cannot be encoded"),
        (line(workspace=None), "workspace is missing"),
        (line(workspace="nowhere"), "no folder"),
        (line(command=[]), "command is empty"),
        (line(command=["echo", 1]), "must be text"),
        (line(command="a\0"), "NUL"),
        (line(patch=["a"]), "patch must be text"),
        (line(timeout=0), "timeout"),
        (line(timeout=True), "timeout"),
        (line(fail_to_pass=["t.py::a"]), "junit is missing"),
        (line(fail_to_pass="t.py::a", junit="r"), "must be a list"),
        (line(fail_to_pass=["a"], FAIL_TO_PASS=["b"]), "two values"),
        (line(pass_to_pas=[]), "Did you mean pass_to_pass"),
        (line(policy={"network": {"mode": "open"}}), "unknown key 'policy'"),
        (line(env=["A=1"]), "env must be an object"),
        (line(env={"A": 1}), "must be text, in quotes"),
        (line(env={"A=1": ""}), "followed by ="),
        (line(setup=[1]), "each word of setup"),
        (line(artifacts=["../x"]), "inside the workspace"),
        (line(artifacts="/etc/*"), "inside the workspace"),
        (line(base_commit="--orphan"), "names no commit"),
        (line(eval_script="true"), "both command and eval_script"),
        (line(junit="r", log_parser="parse_log_pytest"), "both junit and log_parser"),
        (line(log_parser="parse_log_pytest"), "lists no tests"),
        (line(eval_type="lenient"), "eval_type must be"),
        (line(eval_type="fail_only", junit="r"), "needs a log_parser"),
        (line(image_assets='{"test_patch": [{"path": "a.png"}]}'), "downloads none"),
        (line(junit="r", pass_to_pass=["test_a (shop.Tests)", "Tax is added."]), "goes by its docstring"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_names_its_cause(read, text, cause):
    with pytest.raises(BadLinesError) as caught:
        read(f"{line(id='first')}\n{text}\n")
    [problem] = caught.value.problems
    assert "line 2: " in problem and cause in problem


@pytest.mark.parametrize("text", ["x" * (MAX_LINE_CHARACTERS + 1), line(id="x" * 1001)], ids=["line", "id"])
def test_a_line_past_a_cap_is_a_limit_error_too(read, text):
    with pytest.raises(LimitError) as caught:
        read(text)
    assert "is longer than" in caught.value.problems[0]


def test_an_endless_line_and_an_empty_file_are_refused(read):
    with pytest.raises(BadLinesError) as caught:
        read("x" * (MAX_LINE_CHARACTERS + 1))
    assert "line 1: it is longer than 32 MiB" in caught.value.problems[0]
    with pytest.raises(InvalidRequestError, match="no jobs"):
        read("\n")


def test_a_file_saved_on_windows_gives_the_same_jobs(read):
    lines = [line(id="é\u2028"), line(id="b")]
    saved = "\ufeff" + "\r\n \r\n".join(lines).replace('"id"', '"ID"')
    assert read(saved) == read("\n".join(lines) + "\n")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_named_as_the_cause(read, encoding):
    with pytest.raises(BadLinesError) as caught:
        read(line(id="é"), encoding)
    assert "not UTF-8" in caught.value.problems[0]


def test_a_swe_bench_row_is_graded_on_the_models_patch_and_never_the_reference(read, tmp_path):
    row = {"instance_id": "a", "repo": "a/b", "patch": "reference", "command": "true", "junit": "r", "timeout": "2m"}
    row |= {"FAIL_TO_PASS": '["t.py::a"]', "PASS_TO_PASS": ["t.py::b"]}
    for given, graded in ("model", "model"), (None, ""):
        [job] = read(json.dumps(row | {"model_patch": given}), default=str(tmp_path))
        assert (job.id, job.patch, job.tests, job.timeout) == ("a", graded, ["t.py::a", "t.py::b"], 120)


def test_names_in_env_keep_their_case(read):
    [job] = read(line(ENV={"Path": "a", "PATH": "b"}))
    assert job.env == {"Path": "a", "PATH": "b"}


@pytest.fixture
def join(tmp_path):
    """Reads a data set of the rows a and b, with these predictions."""

    def join(text, name="predictions.jsonl", said=None, drop=()):
        (tmp_path / "shop/cart").mkdir(parents=True, exist_ok=True)
        rows = [{"instance_id": name, "repo": "shop/cart", "patch": "reference", "stars": 1} for name in "ab"]
        (tmp_path / "rows.json").write_text(json.dumps(rows, indent=1))
        (tmp_path / name).write_text(text)
        defaults = Defaults(f"{tmp_path}/{{repo}}", "make", "r.xml", dropped_columns=["Stars", *drop])
        return read_jobs(str(tmp_path / "rows.json"), defaults, seconds, str(tmp_path / name), (said or []).append)

    return join


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.jsonl", '{"instance_id": "b", "model_patch": "model", "cost": 1}'),
        ("p.json", '\ufeff[\r\n{"instance_id": "b",\r\n"model_patch": "model"}]'),
        ("p.json", '{"b": {"instance_id": "b", "model_patch": "model"}}'),
    ],
)
def test_predictions_in_each_form_are_joined_to_the_data_set(join, tmp_path, name, text):
    [job] = join(text, name, said := ["before"])
    assert (job.id, job.patch, job.command, job.junit) == ("b", "model", "make", "r.xml")
    assert job.workspace == str(tmp_path / "shop/cart")
    assert said[1:] == ["1 of the 2 rows have no prediction, and are left out"]


def test_dropping_the_rows_own_model_patch_never_grades_the_reference_in_a_predictions_place(join):
    [job] = join('{"instance_id": "a", "model_patch": "model"}', drop=["model_patch"])
    assert job.patch == "model"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"instance_id": "c", "model_patch": ""}', "has no 'c'"),
        ('{"instance_id": "a", "patch": "x"}', "model_patch is missing"),
        ('{"instance_id": "a", "model_patch": ""}\n' * 2, "on line 1 too"),
        ('{"instance_id": "a", "model_patch": "", "FAIL_TO_PASS": []}', "has another fail_to_pass"),
    ],
)
def test_a_bad_prediction_names_its_cause(join, text, cause):
    with pytest.raises(BadLinesError) as caught:
        join(text)
    assert cause in caught.value.problems[0]
