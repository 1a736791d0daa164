"""Facts and their wordings. `readers/` gets both out of files. Nothing here imports torch."""
