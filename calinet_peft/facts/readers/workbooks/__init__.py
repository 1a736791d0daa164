"""Workbooks (xlsx, xls and ods), read as their sheets show them.

Each format has its own library, because python-calamine gives neither number formats nor hidden columns.
"""

from calinet_peft.facts.readers.workbooks.tables import is_workbook, read_workbook

__all__ = ["is_workbook", "read_workbook"]
