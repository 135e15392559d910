"""Writes a job in Protobuf's text format, for models too long to write out op by op."""


class JobWriter:
    """Collects a job's lines. A method that defines a tensor returns its name."""

    def __init__(self, name: str) -> None:
        self._lines = [f'name: "{name}"', "seed: 1"]

    def add(self, line: str) -> None:
        self._lines.append(line)

    def input(self, name: str, dtype: str, shape: list[int], source: str) -> str:
        self.add(f'input {{ name: "{name}" dtype: {dtype} shape: {shape} {source} }}')
        return name

    def weight(self, name: str, shape: list[int], std: float) -> str:
        return self._variable(name, shape, f"init {{ normal {{ std: {std:.4g} }} }}")

    def vector(self, name: str, size: int, value: float, frozen: bool = False) -> str:
        """A scale, a bias or a running statistic. None of them decays."""
        update = "frozen: true" if frozen else "weight_decay: 0"
        return self._variable(name, [size], f"init {{ constant: {value} }} {update}")

    def op(self, output: str, kind: str, *inputs: str, **fields: float | str | list[int]) -> str:
        names = ", ".join(f'"{name}"' for name in inputs)
        values = "".join(f" {field}: {value}" for field, value in fields.items())
        self.add(f'op {{ output: "{output}" input: [{names}] {kind} {{{values} }} }}')
        return output

    def text(self) -> str:
        return "\n".join(self._lines)

    def _variable(self, name: str, shape: list[int], settings: str) -> str:
        self.add(f'variable {{ name: "{name}" shape: {shape} {settings} }}')
        return name


def quote(text: str) -> str:
    """A string literal for a path, whatever bytes it has."""
    data = text.encode(errors="surrogateescape")
    plain = set(range(0x20, 0x7F)) - set(b'"\\')
    return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in data) + '"'
