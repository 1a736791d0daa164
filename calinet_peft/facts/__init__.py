"""Facts, their wordings and their readers. Nothing here imports torch."""
