"""The benchmark's built-in prompts. Each asks for a long answer."""

_MODULE = '''\
class Inventory:
    """Counts of parts, by name."""

    def __init__(self):
        self.items = {}

    def add(self, name, count):
        if count <= 0:
            raise ValueError("count must be positive")
        self.items[name] = self.items.get(name, 0) + count

    def remove(self, name, count):
        if name not in self.items:
            raise KeyError(f"unknown part: {name}")
        if count > self.items[name]:
            raise ValueError(f"only {self.items[name]} left of {name}")
        self.items[name] -= count
        if self.items[name] == 0:
            del self.items[name]

    def total(self):
        return sum(self.items.values())

    def running_low(self, threshold=5):
        return sorted(name for name, count in self.items.items() if count < threshold)

    def report(self):
        lines = [f"{name:<20} {count:>6}" for name, count in sorted(self.items.items())]
        lines.append(f"{'total':<20} {self.total():>6}")
        return "\\n".join(lines)
'''

PROMPTS = {
    "code": (
        "Write a Python class for a binary search tree, with methods to insert, search for and delete a key, "
        "and to list the keys in order."
    ),
    "prose": "Write a long essay on how the printing press changed science, religion and everyday life.",
    "repetitive": (
        f"Rename the class Inventory to Warehouse, and print the whole file again.\n\n```python\n{_MODULE}```"
    ),
}


def filler_text() -> str:
    """Plenty of natural text that every Python has, to fill a context with: the language reference."""
    from pydoc_data.topics import topics

    return "\n".join(topics.values())
