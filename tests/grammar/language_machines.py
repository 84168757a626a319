"""The machines that probe_language prints: what they accept, and random texts of theirs."""

import json
import subprocess


class Machine:
    def __init__(self, printed):
        self.least, self.most, self.states = printed["least"], printed["most"], printed["states"]
        sources = [[] for _ in self.states]
        for state, (_, edges) in enumerate(self.states):
            assert all(a[1] < b[0] for a, b in zip(edges, edges[1:], strict=False))
            for edge in edges:
                sources[edge[3]].append(state)
        queue = [state for state, (accepts, _) in enumerate(self.states) if accepts]
        self.distance = dict.fromkeys(queue, 0)
        for state in queue:
            for source in sources[state]:
                if source not in self.distance:
                    self.distance[source] = self.distance[state] + 1
                    queue.append(source)
        assert len(self.distance) == len(self.states), "a state is a dead end"

    def accepts(self, text):
        if not self.states:
            return False
        state = count = 0
        for byte in text.encode() if isinstance(text, str) else text:
            edge = next((e for e in self.states[state][1] if e[0] <= byte <= e[1]), None)
            if edge is None:
                return False
            state, count = edge[3], count + edge[2]
        return self.states[state][0] and self.least <= count <= self.most

    def samples(self, rng, walks):
        """Texts that it accepts. They favour the ends of the ranges, and must be UTF-8."""
        texts = (self.walk(rng) for _ in range(walks if self.states else 0))
        return [text.decode() for text in texts if self.accepts(text)]

    def walk(self, rng):
        state, text, wander = 0, bytearray(), rng.choice([0, 3, 8, 20, 60])
        while True:
            accepts, edges = self.states[state]
            if accepts and (len(text) >= wander or not edges):
                return bytes(text)
            if len(text) >= wander:
                edges = [e for e in edges if self.distance[e[3]] < self.distance[state]]
            first, last, _, state = rng.choice(edges)
            text.append(rng.choice([first, last, rng.randint(first, last)]))


def machines(build, requests):
    done = subprocess.run(
        [build / "probe_language"], input=json.dumps(requests).encode(), capture_output=True
    )
    assert done.returncode == 0, done.stderr
    for request, line in zip(requests, done.stdout.splitlines(), strict=True):
        printed = json.loads(line)
        assert "error" not in printed, request
        yield Machine(printed)
