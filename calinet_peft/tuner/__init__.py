"""The PEFT method, and the only knowledge of how FFNs are laid out. Start with `config`, `layer` and `model`."""

# Importing peft registers the method, which imports this package's modules. So it must come before any of them begins.
import peft  # noqa: F401
