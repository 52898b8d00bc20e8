// `await using`, as TypeScript compiles it for a Node that lacks it.

import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';

import { connect, type Guard, InvalidError } from 'turnlock';

const [url = '', name = ''] = process.argv.slice(2);
await using client = await connect(url);

async function nest(): Promise<Guard> {
  await using outer = await client.lock(name);
  await sleep(5);
  await assert.rejects(client.lock(name, { timeout: 20_000 }), InvalidError);
  await assert.rejects(client.lock(name, { reentrant: true }), InvalidError);
  return outer;
}

// Tasks beside a block are not inside it, whenever they start.
const guards = await Promise.all([nest(), nest(), sleep(3).then(nest)]);
assert.equal(new Set(guards.map((guard) => guard.token)).size, 3);
assert.ok(guards.every((guard) => guard.signal.aborted));
assert.deepEqual((await client.status(name)).holders, []);

await client.withLock(name, async (outer) => {
  await using inner = await client.lock(name, { reentrant: true });
  assert.equal(inner.token, outer.token);
});

async function handle(handedOver: Guard): Promise<void> {
  await using guard = handedOver;
  await guard.lost();
}

// A task that is handed a guard never shares it with its caller. The caller waits, if it has said `detach`.
const kept = await client.lock(name);
const handling = handle(kept);
await assert.rejects(client.lock(name, { reentrant: true }), InvalidError);
await assert.rejects(client.lock(name, { reentrant: true, shared: true }), InvalidError);
await assert.rejects(client.lock(name), /detach/);
await Promise.all([kept.release(), handling]);
const detached = await client.lock(name);
const waiting = handle(detached.detach());
await assert.rejects(client.lock(name, { timeout: 300 }), { kind: 'timeout' });
await Promise.all([detached.release(), waiting]);

await assert.rejects(
  async () => {
    await using guard = await client.lock(name, { maxHold: 50 });
    await guard.lost();
  },
  { kind: 'lost' },
);
