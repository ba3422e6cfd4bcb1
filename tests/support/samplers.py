"""Samplers with a state of their own, of each kind. Training changes their weights."""

import numpy as np

SIZE = 12


class Eager:
    """Draws a whole order as a pass begins."""

    def __init__(self):
        self.source, self.weights = np.random.default_rng(3), np.ones(SIZE)

    def __len__(self):
        return SIZE

    def shuffled(self, source):
        return source.choice(SIZE, SIZE, False, self.weights / self.weights.sum()).tolist()

    def __iter__(self):
        return iter(self.shuffled(self.source))

    def learn(self, index):
        self.weights[index] += 5

    def state_dict(self):
        return {"source": self.source.bit_generator.state, "weights": self.weights}

    def load_state_dict(self, state):
        self.source.bit_generator.state, self.weights = state["source"], state["weights"]


class Prioritized(Eager):
    """Draws each index from the present weights."""

    def __iter__(self):
        for _ in range(SIZE):
            yield self.shuffled(self.source)[0]


class Rewinding(Eager):
    """Keeps its order and its position in its state."""

    order, position = (), 0

    def __iter__(self):
        if not self.position:
            self.order = self.shuffled(self.source)
        while self.position < SIZE:
            self.position += 1
            yield self.order[self.position - 1]
        self.position = 0

    def state_dict(self):
        return super().state_dict() | {"order": self.order, "position": self.position}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.order, self.position = state["order"], state["position"]


class Restarting(Eager):
    """Starts over in each `__iter__`, unless a state was just loaded, as torchdata's does."""

    epoch = position = resume_at = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.position, self.resume_at = self.resume_at, 0
        for index in self.shuffled(np.random.default_rng(self.epoch))[self.position :]:
            self.position += 1
            yield index

    def state_dict(self):
        return {"position": self.position, "weights": self.weights}

    def load_state_dict(self, state):
        self.resume_at, self.weights = state["position"], state["weights"]


class Incomplete(Eager):
    """Shuffles a list in place, and leaves it out of its state."""

    def __init__(self):
        super().__init__()
        self.order = list(range(SIZE))

    def __iter__(self):
        self.source.shuffle(self.order)
        return iter(self.order)
