"""Members that agree on their next group, over links that keep order and can fail."""

import collections
import itertools
import random

from ferrule._protocol.membership import Membership, Outcome

END = None


class World:
    def __init__(self, size, seed=0):
        self.random = random.Random(seed)
        self.size = size
        self.members = [Membership(rank, size) for rank in range(size)]
        self.links = collections.defaultdict(collections.deque)  # (from, to): what is on its way
        self.blocked = set()  # links that deliver nothing, and do not say so
        self.ended = set()
        self.dead = set()
        self.calls = {}  # rank: the arguments of the attempts that it has yet to start
        self.running = set()
        self.results = collections.defaultdict(list)
        self.sent = collections.Counter()
        self.steps = 0

    def plan(self, ranks=None, attempts=1, **arguments):
        for rank in range(self.size) if ranks is None else ranks:
            self.calls.setdefault(rank, []).extend([arguments] * attempts)
        return self

    def act(self, rank, method, *args, **kwargs):
        member = self.members[rank]
        for peer, data in getattr(member, method)(*args, **kwargs):
            assert peer != rank
            self.sent[rank] += 1
            if (rank, peer) not in self.ended:
                self.links[rank, peer].append(data)
        if rank in self.running and member.result is not None:
            self.running.remove(rank)
            self.results[rank].append(member.result)
            if self.changes(member.result):
                self.calls[rank] = []

    def changes(self, result):
        return isinstance(result, Outcome) and (len(result.members) < self.size or result.newcomers)

    def end_link(self, sender, receiver):
        """What was on its way may be lost, from any message on."""
        if (sender, receiver) not in self.ended:
            self.ended.add((sender, receiver))
            link = self.links[sender, receiver]
            for _ in range(self.random.randint(0, len(link))):
                link.pop()
            link.append(END)

    def cut(self, one, other):
        self.end_link(one, other)
        self.end_link(other, one)

    def freeze(self, rank):
        self.dead.add(rank)
        self.running.discard(rank)

    def kill(self, rank):
        self.freeze(rank)
        for peer in set(range(self.size)) - {rank}:
            self.cut(rank, peer)

    def partition(self, side, silently=False):
        for one, other in itertools.product(side, set(range(self.size)) - set(side)):
            if silently:
                self.blocked |= {(one, other), (other, one)}
            else:
                self.cut(one, other)

    def suspect_falsely(self, rank):
        """Its clock runs ahead of the network."""
        for _ in range(self.random.randint(1, 5)):
            if rank not in self.dead:
                self.act(rank, "tick")

    def step(self):
        """False once nothing is left to happen. Time passes only while nothing else can."""
        self.steps += 1
        assert self.steps < 200 * self.size**2, "the agreement does not end"
        moves = [link for link, data in self.links.items() if data and link not in self.blocked]
        moves += [(None, r) for r, calls in self.calls.items() if calls and r not in self.running]
        if moves := [move for move in moves if move[1] not in self.dead]:
            sender, rank = self.random.choice(moves)
            if sender is None:
                self.running.add(rank)
                self.act(rank, "start", **self.calls[rank].pop(0))
            elif (data := self.links[sender, rank].popleft()) is END:
                self.act(rank, "lose", sender)
            else:
                self.act(rank, "receive", sender, data)
            return True
        for rank in sorted(self.running):
            self.act(rank, "tick")
        return bool(self.running or any(self.calls[r] for r in self.calls.keys() - self.dead))

    def run(self, steps=None):
        for _ in itertools.count() if steps is None else range(steps):
            if not self.step():
                break
        return self

    def outcomes(self):
        """The last result of each member that got a group, even if it died afterwards."""
        last = {rank: results[-1] for rank, results in self.results.items() if results}
        return {rank: result for rank, result in last.items() if isinstance(result, Outcome)}

    def rosters(self):
        return {outcome[:2] for outcome in self.outcomes().values()}
