"""CSV files and workbooks: no row is lost, or changes its columns, without a word."""

import csv
import datetime
import io
import random
import re

import openpyxl
import pytest
from support.dataset import load

from zeroloop.config import Settings, UserError
from zeroloop.dataset.columns import known_columns
from zeroloop.dataset.readers import xlsx_reader
from zeroloop.dataset.readers.files import read_file
from zeroloop.dataset.record import BadRow

KNOWN = known_columns(Settings())
HEADERS = [
    ["text", "kind"],
    ["id", "text", "topic"],
    ["question", "answer"],
    ["prompt", "response"],
    ["id", "question", "answer"],
    ["answer", "question", "source"],
    ["instruction", "input", "output"],
]
NAMES_AS_CELLS = ["question", "answer", "text", "input", "output", "system", "kind"]


def rows_in(path, **options):
    return [row for _, row in read_file(path, KNOWN, **options)]


def save_csv(folder, content):
    (folder / "a.csv").write_text(content)
    return folder / "a.csv"


def save_xlsx(folder, **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    workbook.save(folder / "a.xlsx")
    return folder / "a.xlsx"


def save_lines(folder, lines, rng):
    if rng.random() < 0.05:
        return save_xlsx(folder, rows=lines)
    text = io.StringIO()
    csv.writer(text, delimiter=rng.choice(",;\t|")).writerows(lines)
    return save_csv(folder, text.getvalue())


def number_in(location):
    return int(location.split()[-1])


def numbers_named_in(output):
    lists = re.findall(r"(?:line|row)s? ([\d, ]+)", output)
    return {int(number) for numbers in lists for number in re.findall(r"\d+", numbers)}


def test_a_joined_file_may_have_its_columns_in_another_order(tmp_path, capsys):
    path = save_csv(tmp_path, "question,answer\nA metal?,Tin.\nanswer,question\nElm.,A tree?\n")
    assert rows_in(path) == [{"question": "A metal?", "answer": "Tin."}, {"question": "A tree?", "answer": "Elm."}]
    assert "line 3: read as a header" in capsys.readouterr().out


@pytest.mark.parametrize("second_header", ["response,prompt", "id,answer,question", "Output,Input"])
def test_a_joined_file_with_other_columns_is_refused_at_its_header(tmp_path, second_header):
    with pytest.raises(UserError, match=r"line 3: .* may be a row, or the header"):
        rows_in(save_csv(tmp_path, f"question,answer\nq,a\n{second_header}\nb,r\n"))


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("text,a,b\none,1,2\ntwo,prompt,response\nthree,3,4\n", ["one", "two", "three"]),
        ("text,a,b\n\none,prompt,response\n", ["one"]),
        ("text\none\nquestion,answer\nthree\n", ["one", "question,answer", "three"]),
        ("text\none\n```\ntext\n", ["one", "```", "text"]),
    ],
)
def test_a_row_that_holds_column_names_is_not_the_header(tmp_path, content, texts):
    assert [row["text"] for row in rows_in(save_csv(tmp_path, content))] == texts


@pytest.mark.parametrize("second_header", ["text", "question,answer"])
def test_a_possible_header_in_a_single_column_is_named(tmp_path, capsys, second_header):
    prose = "A sentence is no header if one of its clauses is as long as this one is, problem, solution"
    rows_in(save_csv(tmp_path, f"text\none\n{second_header}\n{prose}\n"))
    assert numbers_named_in(capsys.readouterr().out) == {3}


def test_a_title_is_named_when_only_the_first_rows_are_read(tmp_path, capsys):
    lines = [["Exported in May"], ["text"], ["a"], ["b"], ["c"], ["d"]]
    for path in (save_csv(tmp_path, "\n".join(cell for (cell,) in lines)), save_xlsx(tmp_path, rows=lines)):
        load(tmp_path, path, max_samples_per_dataset=1)
        assert "1: passed over, as a title" in capsys.readouterr().out


def test_a_header_of_unknown_names_is_not_passed_over_for_a_row(tmp_path):
    rows = rows_in(save_csv(tmp_path, "wort,art\nHaus,noun\nSatz,text\nrot,adjective\n"))
    assert [row["wort"] for row in rows] == ["Haus", "Satz", "rot"]


@pytest.mark.parametrize("title", ["Text", "System,Helpdesk", "Question, answer pairs", '"Exported in May'])
def test_a_title_is_passed_over_and_named(tmp_path, capsys, title):
    assert rows_in(save_csv(tmp_path, f"{title}\nquestion,answer\nq,a\n")) == [{"question": "q", "answer": "a"}]
    assert "line 1: passed over, as a title" in capsys.readouterr().out


def test_cells_in_a_column_without_a_name_are_named(tmp_path, capsys):
    rows_in(save_csv(tmp_path, "question,answer,\nq,a,\nr,yes, and no\n"))
    assert "line 3: column 3 is passed over" in capsys.readouterr().out


def test_a_run_of_the_first_release_keeps_its_rows(tmp_path):
    joined = rows_in(save_csv(tmp_path, "question,answer\nanswer,question\na,q\n"), released_rules=True)
    assert joined == [{"question": "answer", "answer": "question"}, {"question": "a", "answer": "q"}]
    late = rows_in(save_csv(tmp_path, "text,a\none,1\nprompt,response\ntwo,2\n"), released_rules=True)
    assert late == [{"prompt": "two", "response": "2"}]


def test_rows_with_column_names_among_their_cells_are_kept_or_named(tmp_path, capsys):
    num_read_whole = 0
    for seed in range(400):
        rng = random.Random(seed)
        header = rng.choice(HEADERS)
        rows = [
            [rng.choice(NAMES_AS_CELLS) if rng.random() < 0.25 else f"cell {seed} {name}" for name in header]
            for _ in range(rng.randint(1, 6))
        ]
        titles = [["Exported in May"], []][: rng.randint(0, 2)]
        expected = {len(titles) + 2 + index: dict(zip(header, row, strict=True)) for index, row in enumerate(rows)}
        try:
            read = {
                number_in(at): row for at, row in read_file(save_lines(tmp_path, [*titles, header, *rows], rng), KNOWN)
            }
        except UserError as error:
            (refused,) = numbers_named_in(str(error))
            assert sum(cell in NAMES_AS_CELLS for cell in expected[refused].values()) > 1, seed
            continue

        # Only a row that is exactly a header may be missing, or change those below it.
        named = numbers_named_in(capsys.readouterr().out)
        headers = [number for number, row in expected.items() if sorted(row.values()) == sorted(header)]
        if headers:
            assert set(headers) <= named, seed
            assert read.keys() == expected.keys() - set(headers), seed
        else:
            assert read == expected, seed
            num_read_whole += 1
    assert num_read_whole > 300


def test_joined_tables_keep_their_columns_or_the_second_header_is_named(tmp_path, capsys):
    for seed in range(400):
        rng = random.Random(seed)
        first = rng.choice(HEADERS)
        second = rng.choice([first, rng.choice(HEADERS)])
        second = rng.sample(second, len(second))
        lines = [first, [f"one {name}" for name in first], second, [f"two {name}" for name in second]]
        expected = [{name: f"one {name}" for name in first}, {name: f"two {name}" for name in second}]
        has_same_columns = sorted(first) == sorted(second)
        try:
            rows = rows_in(save_lines(tmp_path, lines, rng))
        except UserError as error:
            assert not has_same_columns, seed
            assert numbers_named_in(str(error)) == {3}, seed
            continue

        is_named = 3 in numbers_named_in(capsys.readouterr().out)
        assert rows[0] == expected[0], seed
        if has_same_columns:
            assert rows == expected, seed
        elif not isinstance(rows[-1], BadRow):
            is_shifted = any(rows[-1][name] != f"two {name}" for name in first if name in KNOWN)
            assert is_named or not is_shifted, seed


def test_every_sheet_is_read_or_named(tmp_path, capsys):
    path = save_xlsx(
        tmp_path,
        notes=[["Collected in May"]],
        first=[["Support"], [], [None, "Question", "Answer"], [None, "q", "a", "check this"], [], [None, "r"]],
        hidden=[["question", "answer"], ["old", "old"]],
        second=[["answer", "question"], ["c", "s"]],
    )
    assert list(read_file(path, KNOWN)) == [
        ("sheet 'first', row 4", {"question": "q", "answer": "a"}),
        ("sheet 'first', row 6", {"question": "r", "answer": ""}),
        ("sheet 'second', row 2", {"question": "s", "answer": "c"}),
    ]
    output = capsys.readouterr().out
    assert "'notes' is passed over (no known column), 'first' is read, 'hidden' is passed over (hidden)" in output
    assert "row 4: column 4 is passed over" in output


def test_a_workbooks_cells_become_text(tmp_path, capsys):
    cells = ["007", 7, 7.0, 0.1 + 0.2, True, datetime.date(2024, 2, 1), "a_x000D_\nb", " é "]
    path = save_xlsx(tmp_path, rows=[["text"], *([cell] for cell in cells)])
    assert [row["text"] for row in rows_in(path)] == ["007", "7", "7", "0.3", "TRUE", "2024-02-01", "a\nb", " é "]
    assert "without their display format, so A7 is 2024-02-01" in capsys.readouterr().out


@pytest.mark.parametrize(("cell", "problem"), [("=1+1", "never computed"), ("#N/A", "the error #N/A")])
def test_a_cell_without_a_value_is_a_bad_row(tmp_path, cell, problem):
    (row,) = rows_in(save_xlsx(tmp_path, rows=[["text"], [cell]]))
    assert isinstance(row, BadRow)
    assert re.search(f"A2 .*{problem}", str(row))


def test_a_workbook_past_the_size_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(xlsx_reader, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(UserError, match="limit of 1,000 bytes"):
        rows_in(save_xlsx(tmp_path, rows=[["text"], ["a"]]))
