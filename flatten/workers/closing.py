"""For whatever holds workers."""

from typing import Self


class Closing:
    """A `with` block calls `close` at its end."""

    def close(self) -> object:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
