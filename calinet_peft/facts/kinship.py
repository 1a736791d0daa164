"""Built-in relations that people ask about in the same words. A gate is not taught to tell these apart."""

# Model-written. A subject that has facts in two of them gets gates that do tell them apart.
_GROUPS = (
    {"office", "work location"},
    {"job title", "occupation", "position held"},
    {"located in", "location", "country"},
    {"native language", "languages spoken"},
    {"original language", "language of work"},
    {"instance of", "subclass of"},
    {"manufacturer", "developer"},
    {"owned by", "parent organisation"},
    {"creator", "author"},
    {"creator", "inventor"},
    {"release date", "event date"},
)


def kin_of(relation: str) -> set[str]:
    """The relation and those like it."""
    return {relation}.union(*(group for group in _GROUPS if relation in group))
