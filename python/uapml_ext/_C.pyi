from collections.abc import Callable

has_threads: bool
cuda_architectures: str

def launch(
    op: str,
    backward: bool,
    arguments: tuple[object, ...],
    device: int,
    stream: int,
    threads: int,
    allocator: Callable[[int, int], object],
    /,
) -> None: ...
def instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def set_instruction_set(name: str, /) -> None: ...
