"""Sums over a group of completed sessions in two weeks, which can be added and taken away."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sums:
    sessions: float = 0
    turns: float = 0
    squares: float = 0

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(self.sessions + other.sessions, self.turns + other.turns, self.squares + other.squares)

    def __sub__(self, other: "Sums") -> "Sums":
        return Sums(self.sessions - other.sessions, self.turns - other.turns, self.squares - other.squares)

    @property
    def mean(self) -> float:
        return self.turns / self.sessions if self.sessions else 0.0

    @property
    def variance(self) -> float:
        return max(0.0, self.squares - self.turns * self.mean) / (self.sessions - 1) if self.sessions > 1 else 0.0


@dataclass(frozen=True)
class Group:
    previous: Sums = Sums()
    current: Sums = Sums()

    def __add__(self, other: "Group") -> "Group":
        return Group(self.previous + other.previous, self.current + other.current)

    def __sub__(self, other: "Group") -> "Group":
        return Group(self.previous - other.previous, self.current - other.current)

    @property
    def rise(self) -> float:
        return self.current.mean / self.previous.mean - 1
