"""Training loops of many shapes, each with the names that a guard has to warn of.

A shape starts with a line `== title: names`. `GUARD` stands for a guard whose state has `model`,
`optimizer` and the dict `kept`. A shape that does not use torch runs on a bare Python too.
"""

import textwrap

IMPORTS = """\
import collections, contextlib, copy, io, itertools, logging, math, random, time, types
"""

_SHAPES = """
== a plain loop:
with GUARD as run:
    loader = run.loader(range(6))
    loss = None
    for epoch in run.epochs(2):
        rate = 0.1 * 0.9**epoch
        for x in loader:
            x = x + 1
            with contextlib.nullcontext():
                loss = x * rate
            squares = [each * loss for each in range(3)]
            x, loss = loss, x
            run.step()
        print(epoch, loss)
print(loss, x)

== counters and a best loss: updates best best_epoch
updates, best, best_epoch = 0, math.inf, None
with GUARD as run:
    loader = run.loader(range(6))
    for epoch in run.epochs(2):
        for x in loader:
            updates += 1
            run.step()
        score = 1 / (1 + epoch)
        if score < best:
            best, best_epoch = score, epoch
print(best_epoch)

== sums that each epoch starts: total seen
with GUARD as run:
    loader = run.loader(range(6))
    for epoch in run.epochs(2):
        total, seen = 0.0, epoch * len(loader)
        for x in loader:
            total += x
            seen += 1
            run.step()
        print(total)

== a prefetched batch, with timers: batch
def get_batch():
    return random.random()
batch, began, spent, speed = get_batch(), time.time(), 0.0, -1.0
log, file = logging.getLogger("shape"), io.StringIO()
with GUARD as run:
    while True:
        if run.steps >= 6:
            break
        for micro in range(2):
            loss = batch * 2
            batch = get_batch()
        now = time.time()
        took, began = now - began, now
        spent += took
        speed = took if speed < 0 else 0.9 * speed + 0.1 * took
        log.debug("%s", loss)
        file.write("x")
        run.step()

== values that follow the step:
with GUARD as run:
    step, tokens = run.steps, run.steps * 8
    rate = 1.0
    while step < 6:
        if run.steps >= 3:
            rate = 0.1
        step += 1
        tokens += 8 * rate
        run.step()

== copies to and from the state:
kept.update(h=0.0, best=math.inf, n=0, total=0)
with GUARD as run:
    loader = run.loader(range(6))
    h, best, n = kept["h"], kept.get("best"), kept["n"]
    for epoch in run.epochs(2):
        total = kept["total"] if run.mid_epoch else 0
        for x in loader:
            h, n, total = h / 2 + x, n + 1, total + x
            kept["h"], kept["total"] = h, total
            kept.update(n=n)
            run.step()
        if h < best:
            kept["best"] = best = h

== copies in one direction, or too early, or too late: to_only from_only early late
kept.update(to_only=0, from_only=0, early=0, late=0)
to_only, early = 0, kept["early"]
with GUARD as run:
    from_only, late = kept["from_only"], kept["late"]
    while run.steps < 6:
        to_only, from_only, early, late = to_only + 1, from_only + 1, early + 1, late + 1
        kept["to_only"], kept["early"] = to_only, early
        run.step()
        kept["late"] = late

== state that each epoch overwrites: kept.total
kept.update(total=0, careful=0)
with GUARD as run:
    loader = run.loader(range(6))
    for epoch in run.epochs(2):
        kept["total"] = 0
        if not run.mid_epoch:
            kept["careful"] = 0
        for x in loader:
            kept["total"] += x
            kept["careful"] += x
            run.step()

== containers and generators: history window stats rng args
history, window, stats = [], collections.deque(maxlen=3), {"n": 0}
rng, table, args = random.Random(0), {"a": 1}, types.SimpleNamespace(rate=1.0)
line, reseeded = {}, random.Random()
with GUARD as run:
    loader = run.loader(range(6))
    for epoch in run.epochs(2):
        for x in loader:
            window.append(rng.random() * table["a"] * args.rate)
            stats["n"] += 1
            line["loss"] = x
            reseeded.seed(run.steps)
            print(line, reseeded.random())
            run.step()
        history.append(epoch)
        args.rate /= 2

== objects of the script's own: buffer stopper losses
class Meter:
    def __init__(self):
        self.reset()
    def reset(self):
        self.sum = self.count = 0
    def update(self, value):
        self.sum += value
        self.count += 1
class Buffer:
    def __init__(self):
        self.rows, self.place = [0] * 9, 0
    def put(self, row):
        self.rows[self.place % 9] = row
        self.place += 1
class Stopper:
    best = math.inf
    def __call__(self, score):
        self.best = min(self.best, score)
buffer, stopper, each_step = Buffer(), Stopper(), Meter()
def train(loader, run):
    losses, batch_time, end = Meter(), Meter(), time.time()
    for x in loader:
        buffer.put(x)
        each_step.reset()
        each_step.update(x)
        losses.update(x)
        batch_time.update(time.time() - end)
        end = time.time()
        run.step()
    return losses.sum
with GUARD as run:
    loader = run.loader(range(6))
    for epoch in run.epochs(2):
        stopper(train(loader, run))

== a global that a helper changes: CALLS
def count():
    global CALLS, LAST
    CALLS += 1
    LAST = CALLS
def step(run):
    count()
    print(LAST)
    run.step()
globals().update(CALLS=0, LAST=0)
with GUARD as run:
    while run.steps < 6:
        step(run)

== closures: calls position
def make_reader():
    position = 0
    def read():
        nonlocal position
        position += 1
        return position
    return read
def main():
    calls, read = 0, make_reader()
    def count():
        nonlocal calls
        calls += 1
    with GUARD as run:
        while run.steps < 6:
            count()
            read()
            run.step()
main()

== a trainer class: self.count self.rng
class Trainer:
    def __init__(self):
        self.count, self.loss, self.rng, self.kept = 0, None, random.Random(0), kept
    def update(self, x):
        self.loss = x * self.rng.random()
        self.count += 1
        self.kept["loss"] = self.loss
    def fit(self):
        with GUARD as self.run:
            for x in self.run.loader(range(6)).cycle(steps=8):
                self.update(x)
                print(self.loss, self.count)
                self.run.step()
Trainer().fit()

== a generator that prefetches: ahead
def prefetch(batches):
    ahead = None
    for batch in batches:
        if ahead is not None:
            yield ahead
        ahead = batch
with GUARD as run:
    loader = run.loader(range(6))
    for epoch in run.epochs(2):
        for x in prefetch(loader):
            run.step()

== generators that keep nothing:
def forever(batches):
    while True:
        for batch in batches:
            doubled = batch * 2
            yield doubled
with GUARD as run:
    batches = forever(run.loader(range(6)))
    while run.steps < 8:
        x = next(batches)
        run.step()

== a generator with a place of its own: start
def batches(rows):
    while True:
        for start in range(0, len(rows), 2):
            yield rows[start : start + 2]
stream = batches([1] * 12)
with GUARD as run:
    while run.steps < 8:
        x = next(stream)
        run.step()

== a generator that takes the steps: total
def steps(run):
    total = 0
    while run.steps < 6:
        total += 1
        run.step()
        yield total
with GUARD as run:
    for value in steps(run):
        print(value)

== an iterator that is made again: passes
passes = 0
with GUARD as run:
    loader = run.loader(range(4))
    batches = iter(loader)
    while run.steps < 6:
        try:
            x = next(batches)
        except StopIteration:
            batches, passes = iter(loader), passes + 1
            x = next(batches)
        print(x)
        run.step()

== accumulation that is cleared before the step:
with GUARD as run:
    loader = run.loader(range(8))
    for epoch in run.epochs(2):
        total, pending = 0.0, []
        for index, x in enumerate(loader):
            total += x
            pending.append(x)
            if (index + 1) % 2 == 0:
                print(total, pending)
                total = 0.0
                pending.clear()
                run.step()

== rollout buffers: observation
observation, rewards = 0.0, [0.0] * 4
with GUARD as run:
    for iteration in range(run.steps + 1, 7):
        for step in range(4):
            rewards[step] = observation
            observation = random.random()
        last = 0
        for t in reversed(range(4)):
            last = rewards[t] + last / 2
        if iteration % 2 == 0:
            policy_loss = last
        if iteration % 4 == 0:
            print(policy_loss)
        run.step()

== code that is switched off, and caches:
args, average, mask, tables = types.SimpleNamespace(smooth=False), 0.0, None, {}
size, helper = 3, None
with GUARD as run:
    while run.steps < 6:
        if args.smooth:
            average = average / 2 + 1
        if helper is not None:
            helper.update(1)
        if mask is None:
            mask = [1] * size
        key = run.steps % 2
        if key not in tables:
            tables[key] = [key] * size
        print(mask, tables[key])
        run.step()

== an order that each epoch draws: order
with GUARD as run:
    loader = run.loader(range(6))
    for epoch in run.epochs(2):
        order = random.sample(range(6), 6)
        seeded = random.Random(epoch).sample(range(6), 6)
        for x in loader:
            print(order[x], seeded[x])
            run.step()

== a sweep around the guard:
results = []
for trial in range(1):
    with GUARD as run:
        for x in run.loader(range(6)).cycle(steps=4):
            run.step()
    results.append(trial)

== phases around the epochs:
with GUARD as run:
    loader, rate = run.loader(range(3)), 1.0
    for phase in range(1, 3):
        rate /= 10
        for epoch in run.epochs(phase):
            for repeat in range(2):
                for x in loader:
                    print(rate)
                    run.step()

== flags that end the loop:
with GUARD as run:
    loader, stop, done = run.loader(range(6)), False, False
    for epoch in run.epochs(2):
        for x in loader:
            if x > 4:
                stop = True
                break
            run.step()
        if stop:
            break
    while not done:
        done = run.steps > 8
        run.step()

== a reset after the step, and a value set after it: previous
previous, total = None, 0
with GUARD as run:
    while run.steps < 6:
        total += 1
        print(previous, total)
        run.step()
        previous, total = total, 0

== hooks and updates by hand, with torch:
features, weights, frozen = {}, list(model.parameters()), copy.deepcopy(model)
model.register_forward_hook(lambda module, inputs, output: features.update(last=output.detach()))
with GUARD as run:
    while run.steps < 20:
        for weight in frozen.parameters():
            weight.requires_grad = False
        model(torch.rand(2)).sum().backward()
        print(features["last"], list(features.values()))
        for weight in weights:
            weight.data -= weight.grad / 10
            weight.grad = None
        run.step()

== a range of steps: step
with GUARD as run:
    for step in range(6):
        print(step)
        run.step()

== a range of epochs: epoch
with GUARD as run:
    loader = run.loader(range(3))
    for epoch in range(2):
        for x in loader:
            run.step()

== ranges that find their place:
def train(run, first):
    for step in range(first, 4):
        run.step()
with GUARD as run:
    train(run, run.steps)
    for _ in range(100):
        if run.steps >= 8:
            break
        run.step()
    for step in range(12):
        if step < run.steps:
            continue
        run.step()
    while run.steps < 16:
        for micro in range(2):
            if micro == 1:
                run.step()

== a count that is read on the way out: length
with GUARD as run:
    for episode in run.epochs(2):
        for length in itertools.count():
            if run.steps >= 3 * (episode + 1):
                print(length)
                break
            run.step()

== a range inside an epoch: start
with GUARD as run:
    for epoch in run.epochs(2):
        for start in range(0, 12, 3):
            run.step()

== an enumerate whose index is used: index
with GUARD as run:
    loader = run.loader(range(6))
    for epoch in run.epochs(2):
        for index, x in enumerate(loader, 1):
            if index % 5 == 0:
                print(x)
            run.step()

== an enumerate whose index is not:
with GUARD as run:
    loader = run.loader(range(6))
    for epoch in run.epochs(2):
        for index, x in enumerate(loader):
            run.step()
        for index, x in loader.enumerate():
            print(index)
            run.step()
        for batch_index, x in enumerate([1, 2]):
            print(batch_index)

== an islice: islice
with GUARD as run:
    loader = run.loader(range(20))
    for epoch in run.epochs(2):
        for x in itertools.islice(loader, 5):
            run.step()

== a zip with a range: zip
with GUARD as run:
    loader = run.loader(range(20))
    for epoch in run.epochs(2):
        for _, x in zip(range(5), loader):
            run.step()

== a cycle: batches
with GUARD as run:
    batches = itertools.cycle(run.loader(range(4)))
    while run.steps < 6:
        next(batches)
        run.step()

== a cycle beside a loader: cycle
with GUARD as run:
    one, other = run.loader(range(6)), run.loader(range(4), name="other")
    for x, y in zip(one, itertools.cycle(other)):
        run.step()

== a loader that is not wrapped: rows
rows = [1, 2, 3]
with GUARD as run:
    for epoch in run.epochs(2):
        for x in rows:
            run.step()

== progress bars, with torch: index
from tqdm import tqdm
with GUARD as run:
    loader = run.loader(range(6))
    for epoch in run.epochs(2):
        bar = tqdm(enumerate(loader), total=len(loader), file=io.StringIO())
        for index, x in bar:
            bar.set_description(str(index))
            run.step()

== progress bars that do no harm, with torch:
from tqdm import tqdm, trange
with GUARD as run:
    loader, overall = run.loader(range(3)), tqdm(total=9, file=io.StringIO())
    for epoch in tqdm(run.epochs(2), file=io.StringIO()):
        for index, x in tqdm(loader.enumerate(), file=io.StringIO()):
            overall.update(index)
            run.step()
    for step in trange(run.steps, 9, file=io.StringIO()):
        run.step()

== recurrent state, with torch: hidden
def train(run, loader):
    hidden = model.weight.new_zeros(1, 2)
    for x in loader:
        hidden = model(hidden.detach() + x)
        loss = hidden.sum()
        loss.backward()
        optimizer.step()
        run.step()
with GUARD as run:
    loader = run.loader(range(6))
    for epoch in run.epochs(2):
        train(run, loader)

== what is left out of the state, with torch: noise numbers target shadow
import numpy
noise, numbers = torch.Generator(), numpy.random.default_rng(0)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
scaler, target = torch.amp.GradScaler("cpu"), copy.deepcopy(model)
shadow = [each.detach().clone() for each in model.parameters()]
with GUARD as run:
    loader = run.loader(range(6))
    for epoch in run.epochs(2):
        for x in loader:
            x = torch.rand(2, generator=noise) + numbers.random()
            scaler.scale((model(x) - target(x)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            for mine, theirs in zip(shadow, model.parameters()):
                mine.lerp_(theirs.detach(), 0.1)
            run.step()
        scheduler.step()
        for theirs, mine in zip(model.parameters(), target.parameters()):
            mine.data.copy_(theirs.data)

== aliases, constants and scratch tensors, with torch:
weights, bias, frozen = list(model.parameters()), model.bias.data, copy.deepcopy(model).eval()
label, fixed, scaler = torch.zeros(2), torch.rand(2), torch.amp.GradScaler("cpu", enabled=False)
context, criterion = torch.autocast("cpu"), torch.nn.MSELoss()
sampler = torch.utils.data.DistributedSampler(range(6), 1, 0)
total = kept["total"] = torch.zeros(())
with GUARD as run:
    loader = run.loader(torch.utils.data.DataLoader(range(6), sampler=sampler))
    for epoch in run.epochs(2):
        sampler.set_epoch(epoch)
        for x in loader:
            label.fill_(run.steps)
            with context:
                loss = criterion(model(fixed) + frozen(fixed), label)
            scaler.scale(loss).backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            for group in optimizer.param_groups:
                group["lr"] = 0.1 / (1 + run.steps)
            scaler.step(optimizer)
            scaler.update()
            bias.mul_(0.9)
            total += loss.detach()
            run.step()
"""


def _parsed():
    for shape in _SHAPES.split("\n== ")[1:]:
        heading, code = shape.split("\n", 1)
        title, names = heading.split(":")
        yield title, (code.replace("GUARD", "guard(folder, state, **settings)"), set(names.split()))


SHAPES = dict(_parsed())


def in_function(code):
    return f"def script():\n{textwrap.indent(code, '    ')}\nscript()\n"
