"""Read facts, templates and test cases from files and from Python objects.

`read_facts` in `reading.py` takes three steps:

1. A source becomes rows of cells under their column names (`sources.py`). Each kind of file has its reader:
   `tables.py` for CSV, `json_records.py`, `parquet.py` and `workbooks/`.
2. Rows in a special layout become rows with one fact each: `faqs.py`, `chats.py`, `edit_sets.py` and `sparql.py`.
3. Rows become facts, one from each row (`long.py`) or one from each cell (`wide.py`).
"""
