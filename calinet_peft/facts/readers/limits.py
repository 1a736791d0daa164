"""How much input the readers take."""

MAX_FILE_BYTES = 200_000_000
MAX_FOLDER_FILES = 10_000
MAX_ROWS = 1_000_000
MAX_CELL_CHARACTERS = 2_000
MAX_TITLE_LINES = 100  # lines with text above the header of a table
