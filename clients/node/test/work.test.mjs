// The program around the lock: what people really write must be safe, or fail loudly.

import assert from 'node:assert/strict';
import { spawn } from 'node:child_process';
import { getEventListeners, once } from 'node:events';
import { createServer, request } from 'node:http';
import { Readable, Writable } from 'node:stream';
import { describe, it } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { setFlagsFromString } from 'node:v8';
import { runInNewContext } from 'node:vm';

import { Client, connect, InvalidError, LostError } from 'turnlock';

import { block, eventually, GRACE, isFree, LOCAL, onEachBackend, open, serveOf, unique } from './support.mjs';

function collectGarbage() {
  setFlagsFromString('--expose-gc');
  runInNewContext('gc')();
}

const setUp = async (t, url) => [await open(t, url), await open(t, url), unique()];

describe('deferred work', { concurrency: true }, () => {
  it('is covered if it is a promise, a lazy thenable or promises in containers', async (t) => {
    const [client, other, name] = await setUp(t);
    const seen = [];
    const look = async () => seen.push(await sleep(50).then(() => isFree(other, name)));
    await assert.rejects(client.withLock(name, () => [Promise.reject(new RangeError()), look()]), RangeError);
    assert.deepEqual(seen.splice(0), [false]);
    const works = [
      look,
      () => ({ then: (resolve) => look().then(resolve) }),
      () => [[look()]],
      () => ({ orders: [{ sent: look() }] }),
      () => Object.assign(Object.create(null), { sent: look() }),
      () => new Map([['sent', new Set([look()])]]),
      () => new Map([[look(), 'sent']]),
      () => [[1]].map(async (orders) => orders.map(look)),
    ];
    for (const work of works) {
      await client.withLock(name, work);
      assert.deepEqual(seen.splice(0), [false], String(work));
    }
    const failsInside = () => [sleep(50), Promise.resolve().then(() => [Promise.reject(new RangeError())])];
    await assert.rejects(client.withLock(name, failsInside), RangeError);
    await client.withLock(name, () => ({ status: 200, body: Readable.from([1]) }));
    assert.ok(await isFree(other, name));
  });

  it('is refused if the lock cannot cover it', async (t) => {
    const [client, other, name] = await setUp(t);
    const generator = async function* () {
      yield assert.fail('it ran');
    };
    const unfinished = [generator, () => Readable.from([1]), () => setTimeout(() => {}), () => spawn('true')];
    unfinished.push(() => sleep, () => [{ then: assert.fail }], () => new Writable({ write() {} }).end('unwritten'));
    unfinished.push(() => [spawn('true')], () => ({ rows: generator() }));
    const works = [generator, (guard, done) => done(guard), sleep(1), undefined, ...unfinished.map((make) => () => make())];
    for (const work of works) {
      await assert.rejects(client.withLock(name, work), InvalidError);
      await assert.rejects(client.job(name).run(work), InvalidError);
      await assert.rejects(client.election(name).lead('me', work), InvalidError);
    }
    assert.ok(await isFree(other, name));
    assert.equal((await client.history(name)).sinceSuccess, null);
  });

  it('is refused if it is an HTTP call or a response that is still being piped', async (t) => {
    const [client, , name] = await setUp(t);
    const server = createServer().listen(0, '127.0.0.1');
    t.after(() => server.close().closeAllConnections());
    await once(server, 'listening');
    const [call, arrived] = [request({ host: '127.0.0.1', port: server.address().port }), once(server, 'request')];
    const answered = once(call, 'response');
    await assert.rejects(client.job(name).run(() => call.end()), InvalidError);

    const [[, response], body] = [await arrived, new Readable({ read() {} })];
    await client.withLock(name, () => response.setHeader('a', 'b'));
    await assert.rejects(client.withLock(name, () => body.pipe(response)), InvalidError);
    body.push(null);
    await Promise.all([once(response, 'close'), once(call, 'close'), answered.then(([answer]) => answer.resume())]);
    for (const finished of [response, call]) await client.withLock(name, () => finished);
  });

  it('is aborted when the block ends, before the lock goes', async (t) => {
    const [client, , name] = await setUp(t);
    const order = [];
    const first = client.withLock(name, (guard) => {
      sleep(60_000, null, { signal: guard.signal }).catch((error) => order.push(error.name));
      return guard;
    });
    await client.withLock(name, () => order.push('next'));
    assert.deepEqual(order, ['AbortError', 'next']);
    const guard = await first;
    assert.throws(() => guard.check(), InvalidError);
    assert.equal(await guard.lost(), undefined);
  });
});

describe('a loss', { concurrency: true }, () => {
  it('stops work that has the signal, whose error becomes the cause', async (t) => {
    const work = ({ signal }) => sleep(60_000, null, { signal });
    const error = await (await open(t)).withLock(unique(), { maxHold: 2000 }, work).catch((thrown) => thrown);
    assert.ok(error instanceof LostError);
    assert.deepEqual([error.reason, error.workFinished, error.cause.name], ['max_hold', false, 'AbortError']);
  });

  it("is seen by a callback that takes its guard for node-redlock's signal", async (t) => {
    const seen = [];
    const work = async (signal) => seen.push(signal.aborted, await signal.lost().then(() => signal.aborted));
    await assert.rejects((await open(t)).withLock(unique(), { maxHold: 2000 }, work), LostError);
    assert.deepEqual(seen, [false, true]);
  });

  it('may be raced against every step of the work, at the cost of one listener', async (t) => {
    await (await open(t)).withLock(unique(), async ({ lost, signal }) => {
      for (let step = 0; step < 5; step++) await Promise.race([lost(), step]);
      assert.equal(getEventListeners(signal, 'abort').length, 1);
    });
  });

  it('is no success of a job whose work obeys it and returns', async (t) => {
    const [client, name] = [await open(t, LOCAL, { lease: 60_000 }), unique()];
    await assert.rejects(client.job(name, { maxHold: 2000 }).run(({ lost }) => lost()), LostError);
    assert.deepEqual((await client.history(name)).runs.map((run) => run.state), ['lost']);
  });

  it('rejects only once work that ignores it has ended', async (t) => {
    const [client, name] = [await open(t), unique()];
    let hasEnded = false;
    const work = async ({ signal }) => {
      await once(signal, 'abort');
      await sleep(2 * GRACE);
      hasEnded = true;
    };
    await assert.rejects(client.withLock(name, { maxHold: 2000 }, work), { kind: 'lost', workFinished: true });
    assert.ok(hasEnded);
  });

  it('is not papered over by a re-entry', async (t) => {
    const [client, name] = [await open(t), unique()];
    const work = async (guard) => {
      await guard.lost();
      await assert.rejects(client.withLock(name, { reentrant: true }, assert.ifError), LostError);
    };
    await assert.rejects(client.withLock(name, { maxHold: 2000 }, work), { workFinished: true });
  });
});

describe('nesting', { concurrency: true }, () => {
  it('fails at once, or re-enters if asked to', async (t) => {
    const [client, other, name] = await setUp(t);
    await client.withLock(name, async (outer) => {
      await sleep(1);
      await assert.rejects(client.lock(name), { kind: 'invalid', message: /would wait for itself/ });
      await assert.rejects(client.lock([`${name}/other`, name]), InvalidError);
      await assert.rejects(client.job(name).run(assert.ifError), InvalidError);
      await assert.rejects(client.forget(name, { timeout: 1000 }), InvalidError);
      await assert.rejects(other.lock(name), { kind: 'invalid', message: /another client/ });
      assert.equal(await client.tryLock(name), null);
      assert.equal(await client.withLock(name, { reentrant: true }, (inner) => inner.token), outer.token);
      assert.equal(await isFree(other, name), false);
    });
    assert.ok(await isFree(other, name));
  });

  it('lets the tasks of one block re-enter only one at a time', async (t) => {
    const [client, name] = [await open(t), unique()];
    const enter = (work) => client.withLock(name, { reentrant: true }, work);
    await enter(async () => {
      const [first, second] = await Promise.allSettled([enter(() => sleep(20)), enter(assert.ifError)]);
      assert.deepEqual([first.status, second.reason.kind], ['fulfilled', 'invalid']);
      assert.equal(await enter(() => enter(() => 'deep')), 'deep');
    });
  });

  it('lets no reader re-enter beside a writer, but lets readers re-enter a shared lock together', async (t) => {
    const [client, name] = [await open(t), unique()];
    const write = (work) => client.withLock(name, { reentrant: true }, work);
    const read = (work) => client.withLock(name, { reentrant: true, shared: true }, work);
    const sideBySide = async (...enters) => {
      const outcomes = await Promise.allSettled(enters.map((enter) => enter(() => sleep(20, 'in'))));
      return outcomes.map(({ value, reason }) => value ?? reason.kind);
    };
    await write(async () => {
      assert.deepEqual(await sideBySide(write, read), ['in', 'invalid']);
      assert.deepEqual(await sideBySide(read, write), ['in', 'invalid']);
      assert.deepEqual(await read(() => sideBySide(read, write)), ['in', 'invalid']);
    });
    assert.deepEqual(await read(() => sideBySide(read, read)), ['in', 'in']);
  });

  it('does not let tasks in that only run beside the block, or outlive it', async (t) => {
    const [client, , name] = await setUp(t);
    const tokens = new Set();
    const enter = () => client.withLock(name, { reentrant: true }, ({ token }) => sleep(5, tokens.add(token)));
    let later;
    await client.withLock(name, ({ token, signal }) => {
      tokens.add(token);
      later = once(signal, 'abort').then(enter);
    });
    await Promise.all([later, enter(), sleep(2).then(enter), sleep(7).then(enter)]);
    assert.equal(tokens.size, 5);
  });
});

it('a guard that nothing refers to stays held', async (t) => {
  const [client, other, name] = await setUp(t);
  await client.lock(name);
  collectGarbage();
  await sleep(GRACE);
  assert.equal(await isFree(other, name), false);
});

it('work that schedules its own next run keeps no earlier guard alive', async (t) => {
  const [client, name, guards] = [await open(t), unique(), []];
  let last;
  const run = () =>
    client.withLock(name, (guard) => {
      void guard.lost();
      if (guards.push(new WeakRef(guard)) < 10) setTimeout(run);
      else last = guard;
    });
  await run();
  await eventually('the last release', async () => last && (await isFree(client, name)));
  await sleep(0);
  collectGarbage();
  assert.deepEqual([guards[1].deref(), last.name], [undefined, name]);
});

it("a value that is missing or misspelt, or another lock's habit, is an error and takes no lock", async (t) => {
  const [client, other, name] = await setUp(t);
  const wrongOptions = [
    ...['timeout', 'maxHold', 'permits', 'shared', 'noWait', 'reentrant', 'label'].map((key) => ({ [key]: undefined })),
    ...[null, NaN, Infinity, -1, '5s'].map((timeout) => ({ timeout })),
    { timeOut: 5 },
    { shared: 'false' },
    { permits: 1.5 },
    { shared: true, permits: 2 },
    { signal: new AbortController() },
    new AbortController().signal,
    5000,
    null,
    async () => {},
  ];
  for (const options of wrongOptions) await assert.rejects(client.lock(name, options), InvalidError);
  const wrongNames = [undefined, '', 42, [], [name, undefined], { any: name }, 'a\nb', '\ud800', 'x'.repeat(5 << 20)];
  for (const names of wrongNames) await assert.rejects(client.lock(names), InvalidError);
  await assert.rejects(client.withLock(name, assert.ifError, { timeout: 5 }), InvalidError);
  await assert.rejects(client.lock(name, {}, assert.ifError), InvalidError);
  await assert.rejects(client.tryLock(name, {}, assert.ifError), InvalidError);
  await assert.rejects(client.election(name).campaign('me', {}, assert.ifError), InvalidError);
  await assert.rejects(client.job(name).run(assert.ifError, { once: 'march' }), InvalidError);
  assert.throws(() => client.job(name, { once: 'march' }, assert.ifError), InvalidError);
  assert.throws(() => new Client(LOCAL), InvalidError);
  await assert.rejects(client.breakLock(name, 42), InvalidError);
  assert.throws(() => client.job(name, { once: undefined }), InvalidError);
  await assert.rejects(client.job(name, { once: '' }).run(assert.ifError), InvalidError);
  for (const url of [undefined, '']) await assert.rejects(connect(url), InvalidError);
  await assert.rejects(connect(LOCAL, { password: undefined }), InvalidError);
  assert.ok(await isFree(other, name));
});

onEachBackend(
  (url) => {
    it('work that never yields is told by any kind of look', async (t) => {
      const client = await open(t, url);
      const looks = [({ check }) => check(), (guard) => guard.signal.throwIfAborted()];
      for (const look of looks) {
        const work = (guard) => {
          for (let round = 0; round < 6000; round++) block(look(guard) ?? 10);
        };
        await assert.rejects(client.withLock(unique(), { maxHold: 1000 }, work), { reason: 'max_hold', workFinished: false });
      }
    });

    it('a look gets through behind more requests than the pipe takes', async (t) => {
      const [client, name] = [await open(t, url, { lease: 6000 }), unique()];
      const guard = await client.lock(name);
      const flood = Array.from({ length: 8 }, () => assert.rejects(client.lock('x'.repeat(100_000)), InvalidError));
      block(1000);
      assert.ok(guard.isHeld());
      await Promise.all(flood);
    });

    it('a shutdown is seen by work that never yields', async (t) => {
      const client = await open(t, url, { lease: 600_000 });
      const guard = await client.lock(unique());
      const shutdown = client.shutdown(100);
      assert.equal(guard.isHeld(), false);
      assert.ok(guard.signal.reason.timeLeft <= 100);
      await shutdown;
    });

    it('a grant that lies in the pipe at a close starts no work', async (t) => {
      const [client, name] = [await open(t, url, { lease: 600_000 }), unique()];
      await client.withLock(name, () => {});
      let hasStarted = false;
      const refused = assert.rejects(client.withLock(name, () => (hasStarted = true)), { message: /closed/ });
      // The request is written in a microtask.
      await Promise.resolve();
      block(GRACE);
      await Promise.all([client.close(), refused]);
      assert.equal(hasStarted, false);
    });

    it('a serve that is killed while the work blocks is a loss', async (t) => {
      const [client, name] = [await open(t, url), unique()];
      const work = async () => {
        process.kill(await serveOf(client, name), 'SIGKILL');
        block(GRACE);
      };
      await assert.rejects(client.withLock(name, work), { reason: 'expired', workFinished: true });
    });
  },
  { concurrency: false },
);
