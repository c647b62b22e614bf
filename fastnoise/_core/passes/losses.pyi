from typing import final

KINDS: dict[str, int]

@final
class Loss:
    name: str
    parameter: float
    classes: int
    def __init__(self, name: str, parameter: float = ..., classes: int = ...) -> None: ...
