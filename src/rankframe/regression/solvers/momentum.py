"""Nesterov momentum with adaptive restart."""


class RestartedMomentum:
    """The extrapolation weight k / (k + 3), where k counts the steps since the last restart."""

    def __init__(self) -> None:
        self.step_count = 0

    @property
    def weight(self) -> float:
        return self.step_count / (self.step_count + 3)

    def advance(self, *, should_restart: bool) -> None:
        self.step_count = 0 if should_restart else self.step_count + 1
