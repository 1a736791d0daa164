"""Knowledge probes. Reading and drawing their items needs no torch; `measuring` scores a model on them."""
