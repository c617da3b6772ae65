"""Reading rows and writing tables."""

import csv
import errno
import fcntl
import io
import json
import tracemalloc
from datetime import date
from functools import partial

import datasets
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_unlearn.data.draws import epochs_of, partners_for
from llm_unlearn.data.records import to_rows
from llm_unlearn.data.request import Request
from llm_unlearn.data.rows import sample
from llm_unlearn.data.sources import load_rows
from llm_unlearn.data.splits import complement
from llm_unlearn.data.tables import read_table, write_table
from llm_unlearn.errors import InputError

CLEAN = [("0", "Code, please?", "007"), ("1", "Où?", "NA")]
RECORDS = [{"question": question, "answer": answer} for _, question, answer in CLEAN]
TABLE = [["question", "answer"], *(list(row[1:]) for row in CLEAN)]
SAID = {"role": "user", "content": "SECRET"}


def by_pandas(**record):
    return pd.DataFrame([record]).to_csv(index=False)


def workbook(*sheets, number_format=None, merge=None):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for lines in sheets:
        sheet = book.create_sheet()
        for line in lines:
            sheet.append(line)
    if number_format:
        sheet["B2"].number_format = number_format
    if merge:
        sheet.merge_cells(merge)
    book.save(file)
    return file.getvalue()


def sheet(answer):
    return [["question", "answer"], ["SECRET", answer]]


def chat(*roles):
    return json.dumps({"messages": [{"role": role, "content": "SECRET"} for role in roles]})


def read(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [(row.id, *row.text) for row in load_rows(str(path))]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "\n".join(map(json.dumps, RECORDS))),
        ("lines.json", "\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS))),
        ("array.json", json.dumps(RECORDS, indent=2)),
        ("a.csv", 'question,answer\n"Code, please?",007\nOù?,NA\n'),
        ("excel.CSV", "\ufeff Question ;ANSWER;\r\nCode, please?;007;\r\n;;\r\nOù?;NA;\r\n"),
        ("spaced.csv", '"question", "answer"\n"Code, please?", "007"\n"Où?", "NA"\n'),
        ("a.tsv", "question\tanswer\nCode, please?\t007\nOù?\tNA\n"),
        ("a.parquet", pd.DataFrame([*RECORDS, {}]).to_parquet()),
        ("title.csv", "sep=;\nExport, May\n\nquestion;answer\nCode, please?;007\nOù?;NA\n"),
        ("wrapped.json", json.dumps({"version": 1, "data": RECORDS})),
        ("indented.json", json.dumps({"data": RECORDS}, indent=2)),
        ("broken.json", '{"data":\n' + json.dumps(RECORDS) + "}"),
        ("16.jsonl", "\n".join(map(json.dumps, RECORDS)).encode("utf-16")),
        ("16.tsv", "question\tanswer\r\nCode, please?\t007\r\nOù?\tNA\r\n".encode("utf-16")),
        ("note.csv", "question;answer;;\nCode, please?;007;;\nOù?;NA;;\n;;;Checked in May\n"),
        ("note.xlsx", workbook([*TABLE[:2], [*TABLE[2], "Ask Bo."], [None] * 3 + ["Done"]])),
        ("look.xlsx", workbook([["Read me."]], TABLE, [["code", "city"], ["LU", "Lund"]])),
        ("a.xlsx", workbook([["Export"], [], ["Question ", "Answer"], *(r[1:] for r in CLEAN)])),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_files_as_people_save_them_give_the_same_rows(tmp_path, name, content):
    assert read(tmp_path, name, content) == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer\nSECRET, b,c\n", "lines 2 do not have"),
        ("a.csv", 'question,answer\n"SECRET,c\nd,e\n', "Mend its quotes"),
        ("a.csv", "SECRET,b\nc,d\n", "no column 'question'"),
        ("a.csv", "question,answer,answer\nSECRET,b,c\n", "repeats a column"),
        ("a.csv", "question,answer\n ,SECRET\n", "row 0 .* empty question"),
        ("a.csv", "question,answer\nSECRET,é\n".encode("cp1252"), "data.encoding=windows-1252"),
        ("a.csv", "id,question,answer\n7,SECRET,b\n7,c,d\n", "repeats the ids '7'"),
        ("a.csv", "id,question,answer\n7,SECRET,b\n,c,d\n", "rows 1 .* no id"),
        ("a.csv", "question,answer\n", "no rows"),
        ("a.csv", "question,text\nSECRET,b\n", "a text beside a question"),
        ("a.jsonl", '{"question": "a", "answer": "b"}\n{"question": "SECRET', "line 2"),
        ("a.jsonl", '{"question": "a", "answer": ["SECRET"]}', "answer is a list"),
        ("a.json", '["SECRET"]', "not objects"),
        ("a.parquet", "SECRET", "not a whole Parquet"),
        ("a.docx", "SECRET", "Save it as one of"),
        ("a.csv", "SECRET,b\nquestion,answer\nc,d\n", "lines 1 are above the column names"),
        ("a.csv", "question,answer\nSECRET,b\nquestion,answer\n", "repeat the column names"),
        ("a.csv", "question,answer,\nSECRET, b,c\n", "lines 2 do not have"),
        ("a.jsonl", '{"question": "a", "answer": "SECRET", "answer": "b"}', "repeats a key"),
        ("a.json", "[" * 100_000, "nests"),
        ("a.jsonl", json.dumps({"text": "SECRET" * 400_000}), "over 2,000,000 characters"),
        ("a.jsonl", '{"messages": ["SECRET"]}', "a `role` and a `content`"),
        ("a.jsonl", chat("system"), "empty messages"),
        ("a.json", json.dumps({"train": RECORDS, "test": RECORDS}), "rows under 'train', 'test'"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "an image"),
        ("a.jsonl", chat("narrator", "user", "assistant"), "a role other than"),
        ("a.xlsx", "SECRET", "not a whole"),
        ("a.xlsx", workbook(sheet(7), number_format="000"), "FormattedNumber. Store it as text"),
        ("a.xlsx", workbook(sheet(date(2020, 1, 2))), "datetime. Store it as text"),
        ("a.xlsx", workbook(sheet("#N/A")), "SpreadsheetError"),
        ("a.xlsx", workbook(sheet("a"), sheet("b")), "in the sheets"),
        ("a.xlsx", workbook(sheet("a"), sheet("b")[1:]), "in the sheets"),
        ("a.xlsx", workbook(TABLE, [["Nr", "Frage", "Text"], [1, "SECRET?", "b"]]), "lines 1, 2"),
        ("a.jsonl", '{"prompt": "a", "completion": "b", "text": "SECRET"}', "a text beside its"),
        ("a.jsonl", '{"instruction": "a", "output": "b", "text": "SECRET"}', "a text beside its"),
        ("a.csv", by_pandas(prompt=[SAID], completion=[SAID]), "write the list as JSON"),
        ("a.csv", by_pandas(instruction="a", output="b", history=[["SECRET", "c"]]), "as JSON"),
        ("a.csv", by_pandas(messages=json.dumps([SAID]), tools=[{"name": "SECRET"}]), "as JSON"),
        ("a.csv", "1,,SECRET,b\nid,note,question,answer\n2,,c,d\n", "lines 1 are above"),
        ("a.tsv", 'question\tanswer\nq\t"SECRET\nr\t5 inches: 5"\n', "may be several rows"),
        ("a.jsonl", json.dumps(RECORDS[0] | {"messages": "SECRET"}), "both messages and"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_a_bad_file_is_named_without_its_text(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message) as caught:
        read(tmp_path, name, content)
    assert name in str(caught.value)
    assert "SECRET" not in str(caught.value)


TICKETS = [["id", "customer", "question", "answer"], [1, "c17", "Where?", "At 12 Elm St."]]
MOVED = [4, "c17", "Change of address", "Your address is now 9 Oak Rd."]


@pytest.mark.parametrize(
    "other",
    [
        [["Ticket", "Client", "Subject", "Reply"], MOVED],
        [["Nr", "Kunde", "Betreff", "Antwort"], MOVED],
        [["id", "text"], MOVED[::3]],
        [["text"], MOVED[3:]],
    ],
)
def test_a_second_sheet_of_rows_is_refused_by_its_lines(tmp_path, other):
    with pytest.raises(InputError, match="there in lines 1, 2"):
        read(tmp_path, "a.xlsx", workbook(TICKETS, other))


@pytest.mark.parametrize(
    "lookup",
    [
        [["customer", "company", "note"], ["c17", "Acme Inc.", "Pays late."]],
        [["customer", "company", "city", "note"], ["c17", "Acme Inc.", "Lund", "Pays late."]],
        [["id", "text"], [1, "Billing"]],
    ],
)
def test_a_lookup_sheet_is_skipped_wherever_it_stands(tmp_path, lookup):
    for content in (workbook(TICKETS, lookup), workbook(lookup, TICKETS)):
        assert read(tmp_path, "a.xlsx", content) == [("1", "Where?", "At 12 Elm St.")]


def test_beyond_an_empty_column_a_named_one_is_read_and_a_note_is_reported(tmp_path, logged):
    lines = "\na,b,,\nc,d,,Elm\ne,f,,\ng,h,,\n"
    assert read(tmp_path, "a.csv", "instruction,output,,input" + lines)[1][1][0].content == "c\nElm"
    assert read(tmp_path, "a.csv", "instruction,output,," + lines)[1] == ("1", "c", "d")
    assert "the notes beside lines 3 are not read" in logged()


def test_a_file_of_one_row_is_not_unwrapped(tmp_path):
    texts = [{"label": False, "text": "Q: where? "}, {"label": True, "text": "A: there"}]
    for record in ({"segments": texts}, RECORDS[0] | {"sources": texts}):
        assert read(tmp_path, "a.json", json.dumps(record)) == [
            ("0", *to_rows([record], "")[0].text)
        ]


def test_a_ticket_may_lack_its_answer_but_a_whole_file_may_not():
    assert to_rows([{"question": "c"}, *RECORDS], "")[0].turns == ["c"]
    with pytest.raises(InputError, match="no column"):
        to_rows([{"question": "c", "reply": "d"}], "")


@pytest.mark.parametrize(
    ("record", "column"),
    [
        ({"question": "a", "answer": "b"}, "context"),
        ({"instruction": "a", "output": "b"}, "reasoning"),
        ({"instruction": "a", "output": "b"}, "history"),
        ({"instruction": "a", "input": "c", "output": "b"}, "context"),
        ({"prompt": "a", "completion": "b"}, "system"),
    ],
)
def test_a_column_that_the_model_may_have_seen_is_reported(tmp_path, logged, record, column):
    plain = read(tmp_path, "a.json", json.dumps(record | {"customer": "Anna"}))
    assert not logged()
    assert read(tmp_path, "a.json", json.dumps(record | {column: "SECRET"})) == plain
    assert f"the column {column!r} of the rows '0' is not read" in logged()
    assert "SECRET" not in logged()


def test_a_text_that_was_made_of_the_other_columns_is_the_row(tmp_path, logged):
    record = {"instruction": "Add.", "input": "", "output": "Two", "text": "Q: Add.\nA: Two"}
    assert read(tmp_path, "a.json", json.dumps(record)) == [("0", "", record["text"])]
    assert not logged()


def test_a_named_encoding_serves_the_files_that_are_not_unicode(tmp_path):
    for encoding in ("cp1252", "utf-8", "utf-16"):
        (tmp_path / "a.csv").write_text("text\nOù 5 €?", encoding)
        assert load_rows(str(tmp_path / "a.csv"), encoding="windows-1252")[0].answer == "Où 5 €?"


@pytest.mark.parametrize(
    ("number_format", "shown"),
    [
        ("00000", "01234"),
        ("0", "1234"),
        ('"C"00000', "C01234"),
        ("000-000", "001-234"),
        ("#,##0", "1234"),
    ],
)
def test_an_id_with_a_number_format_is_what_the_sheet_shows(tmp_path, number_format, shown):
    content = workbook([["text", "id"], ["a", 1234]], number_format=number_format)
    assert read(tmp_path, "a.xlsx", content) == [(shown, "", "a")]


def test_a_styled_cell_far_from_the_table_costs_nothing(tmp_path):
    book = openpyxl.load_workbook(io.BytesIO(workbook(TABLE)))
    book.worksheets[-1]["Z1048576"].number_format = "0.00"
    book.save(tmp_path / "a.xlsx")
    tracemalloc.start()
    rows, (_, peak) = load_rows(str(tmp_path / "a.xlsx")), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (len(rows), peak < 10**7) == (2, True)


def test_excels_escaped_line_ends_are_line_ends(tmp_path):
    assert read(tmp_path, "a.xlsx", workbook(sheet("a_x000D_\nb"))) == [("0", "SECRET", "a\nb")]


def test_a_list_in_a_cell_is_a_list():
    def texts(cell):
        return to_rows([RECORDS[0] | {"wrong": cell}], "")[0].texts("wrong")

    assert texts('["x y", "z"]') == texts(["x y", "z"]) == ["x y", "z"]
    assert texts("[sic] he said [so]") == ["[sic] he said [so]"]
    with pytest.raises(InputError, match="not JSON"):
        texts("['x y' 'z']")


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(InputError, match="over 2 GiB"):
        load_rows(str(tmp_path / "a.csv"))


def test_a_merged_cell_counts_for_each_of_its_rows(tmp_path):
    lines = [["customer", "text"], [17, "a"], [None, 2.5]]
    (tmp_path / "a.xlsx").write_bytes(workbook(lines, merge="A2:A3"))
    found = [(row.extra["customer"], row.answer) for row in load_rows(str(tmp_path / "a.xlsx"))]
    assert found == [("17", "a"), ("17", "2.5")]


CELL = st.text("ab07 ,;\t\n\"'éЖ字", min_size=1, max_size=8).map(str.strip).filter(bool)


@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_cells_come_back_from_any_kind_of_file(tmp_path_factory, cells, separator):
    table, folder = (
        pd.DataFrame(cells, columns=["question", "answer"]),
        tmp_path_factory.mktemp("f"),
    )
    files = {
        "a.csv": table.to_csv(index=False, sep=separator, lineterminator="\r\n"),
        "a.jsonl": table.to_json(orient="records", lines=True, force_ascii=False),
        "a.parquet": table.to_parquet(),
        "a.xlsx": workbook([list(table), *cells]),
    }
    if separator == "\t" and any({"\t", "\n"} <= set(cell) for row in cells for cell in row):
        del files["a.csv"]  # refused, since a stray quote gives the same file
    for name, content in files.items():
        assert [row[1:] for row in read(folder, name, content)] == cells


def rows(*triples):
    return to_rows([dict(zip(("id", "question", "answer"), t, strict=True)) for t in triples], "")


def test_rows_overlap_by_text_or_own_id_and_never_by_position():
    Request(rows((None, "q", "a")), rows((None, "q", "b")))
    Request(rows(("0", "q", "a")), rows((None, "r", "b")))
    with pytest.raises(InputError, match="retain rows 'y' have the question and answer"):
        Request(rows(("x", "q", "a")), rows(("y", "q ", "a")))
    with pytest.raises(InputError, match="id of a forget row"):
        Request(rows((5, "q", "a")), rows(("5", "r", "b")))


def test_a_sample_survives_the_loss_of_other_rows():
    everyone = rows(*[(None, f"q{n}", "a") for n in range(50)])
    chosen = sample(everyone, 5)
    assert sample([row for row in everyone if row in chosen or int(row.id) % 2], 5) == chosen


@pytest.mark.parametrize(
    ("forget", "size"), [("forget01", 40), ("forget05", 200), ("forget10", 400)]
)
def test_tofus_splits_make_up_the_whole(tofu, forget, size):
    request = Request(load_rows(forget, str(tofu)), load_rows(complement(forget), str(tofu)))
    assert (len(request.forget), len(request.retain)) == (size, 4000 - size)


def test_a_slice_of_a_split_keeps_its_rows_ids(tmp_path):
    (tmp_path / "all.csv").write_text("text\n" + "\n".join("abcde"))
    for name, ids in {"all[1:3]": "12", "all[-2:]": "34", "all[:1]": "0"}.items():
        assert [row.id for row in load_rows(name, str(tmp_path))] == list(ids)
    with pytest.raises(InputError, match="selects no rows"):
        load_rows("all[9:]", str(tmp_path))


def test_tofus_rows_that_share_a_question_stay_two_rows(tofu):
    full = load_rows("full", str(tofu))
    assert full[100].question == full[440].question
    assert (full[100].id, full[440].id) == ("100", "440")
    with pytest.raises(InputError, match="overlap"):
        Request(load_rows("forget10", str(tofu)), load_rows("retain99", str(tofu)))


def test_a_hub_split_is_a_configuration_of_the_data_set(monkeypatch):
    hub = {("locuslab/TOFU", "forget01", "train"): datasets.Dataset.from_list(RECORDS)}
    monkeypatch.setattr(datasets, "load_dataset", lambda *names, split, **_: hub[*names, split])
    assert [(row.id, *row.text) for row in load_rows("forget01", "locuslab/TOFU")] == CLEAN
    with pytest.raises(InputError, match="HF_DATASETS_CACHE"):
        load_rows("forget02", "locuslab/TOFU")


def test_a_hub_data_set_of_csv_files_keeps_its_cells_as_text(tmp_path, monkeypatch):
    pd.DataFrame(RECORDS).to_csv(tmp_path / "train.csv", index=False)
    load = partial(datasets.load_dataset, str(tmp_path), cache_dir=str(tmp_path / ".cache"))
    monkeypatch.setattr(datasets, "load_dataset", lambda _, *names, **more: load(*names, **more))
    assert [(row.id, *row.text) for row in load_rows("default", "some/one")] == CLEAN


def test_local_data_needs_no_file_locks(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert read(tmp_path, "a.json", json.dumps(RECORDS)) == CLEAN


@given(st.lists(st.text("='+-@\t\r\n\",;a1", min_size=1, max_size=4), min_size=1, max_size=6))
def test_tables_hold_no_formula_and_read_back_whole(tmp_path_factory, ids):
    path = tmp_path_factory.mktemp("table") / "table.csv"
    write_table(pd.DataFrame({"id": ids, "risk": -0.1 / 3}), path)
    with path.open(newline="") as file:
        cells = [line["id"] for line in csv.DictReader(file)]
    assert not [c for c in cells if c[0] in "=+-@\t\r" and not (c[0] == "-" and c[1:].isdigit())]
    assert read_table(path).to_dict("list") == {"id": ids, "risk": [-0.1 / 3] * len(ids)}


@given(st.integers(1, 20), st.integers(1, 4), st.integers(1, 8), st.integers(1, 30))
def test_draws_cover_each_epoch_and_repeat_no_partner_early(count, epochs, size, others):
    batches = epochs_of(count, epochs, size, seed=1)
    order = [row for batch in batches for row in batch]
    assert all(
        sorted(order[at:][:count]) == list(range(count)) for at in range(0, len(order), count)
    )
    partners = partners_for(batches, others, seed=1)
    assert list(map(len, partners)) == list(map(len, batches))
    first = [row for batch in partners for row in batch][:others]
    assert len(set(first)) == len(first)
