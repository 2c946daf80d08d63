"""Each state keeps the one before it."""

from loop import FIXED, KIB, watched


class State:
    def __init__(self, previous):
        self.previous = previous
        self.board = bytearray(b"x") * (4 * KIB)  # leaks


class Game:
    state = None

    def move(self):
        self.state = State(None if FIXED else self.state)


game = Game()
for _ in watched(4 * KIB):
    game.move()
