"""A report in the terminal."""

from tune.tuner.report.sheet import Sheet


def test_in_80_columns_a_wide_table_breaks_no_word(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    table = [
        ["SLO", "verdict", "measured, ms", "samples", "late", "may be late", "independent"],
        ["p99_e2e ≤ 500 ms", "inconclusive", "1,382.4", "122,875", "1,003", "1,228.8", "10,224"],
    ]
    Sheet("Search", table=table).print()
    words = {word for row in table for cell in row for word in cell.split()}
    assert words <= set(capsys.readouterr().out.split())
