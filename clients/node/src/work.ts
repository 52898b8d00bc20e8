// Runs a block's callback to its real end, and refuses work that would go on after the release.

import { ChildProcess } from 'node:child_process';
import { ClientRequest, OutgoingMessage } from 'node:http';
import { Readable, Writable } from 'node:stream';
import { types } from 'node:util';

import { InvalidError } from './errors.js';
import type { Ending, Guard } from './guard.js';
import { runInside } from './nesting.js';
import { refuseExtra } from './options.js';

/** How far into a result promises are looked for. */
const DEEPEST = 4;

/** What runs under a lock. The lock is kept until the promise that it returns has settled. */
export type Work<T> = (guard: Guard) => T | PromiseLike<T>;

/** @internal Parts the arguments of a call whose options are optional. */
export function optionsAndWork<T>(rest: [Work<T>] | [unknown, Work<T>]): [unknown, Work<T>] {
  if (rest.length > 1 && typeof rest[0] === 'function') throw new InvalidError('the options come before the callback');
  refuseExtra(rest.length, 2);
  const [options, work] = rest.length === 2 ? rest : [undefined, rest[0]];
  checkWork(work);
  return [options, work];
}

/** @internal All that can be found wrong before the wait. */
export function checkWork(work: unknown): void {
  if (typeof work !== 'function') {
    const hint = types.isPromise(work) ? 'a promise, whose work has begun without the lock' : typeof work;
    throw new InvalidError(`the work must be a function, such as \`async () => { … }\`, but is ${hint}`);
  }
  if (types.isGeneratorFunction(work)) {
    throw new InvalidError(
      'the work is a generator, whose body would run after the release; take the lock inside it, with `await using`',
    );
  }
  if (work.length > 1) {
    throw new InvalidError('the work gets a guard and no `done` callback; return a promise that settles when it ends');
  }
}

/** @internal A grant may have lain in the pipe through a pause, and its loss behind it. */
export async function confirm(granted: Promise<Guard>): Promise<Guard> {
  const guard = await granted;
  // The release of a lost lock rejects.
  if (!guard.isHeld()) await guard.end();
  return guard;
}

/** @internal Runs the work, and then releases. A loss goes before the work's own error, which it has often caused. */
export async function runUnder<T>(guard: Guard, work: Work<T>): Promise<T> {
  if (!guard.isHeld()) await guard.end();
  let ending: Ending = { finished: true };
  guard.session.keepAlive();
  try {
    const value = await runInside(guard, () => work(guard));
    if (isObject(value)) await finishParts(value, new Set(), DEEPEST);
    refuseUnfinished(describeUnfinished(value));
    return value;
  } catch (cause) {
    ending = { finished: false, cause };
    throw cause;
  } finally {
    guard.session.letExit();
    await guard.end(ending);
  }
}

/** Waits for the promises in `value`, as from `items.map(async …)` without `Promise.all`, and for those in their results. */
async function finishParts(value: unknown, seen: Set<object>, rounds: number): Promise<void> {
  const parts = partsOf(value, seen);
  const promises = rounds > 0 ? parts.filter(types.isPromise) : [];
  if (promises.length > 0) {
    const ends = promises.map(async (promise) => finishParts(await promise, seen, rounds - 1));
    await Promise.allSettled(ends);
    await Promise.all(ends);
  }
  for (const part of parts) refuseUnfinished(describeUnfinishedPart(part));
}

/** `value`, the objects in it, and so on. Each counts once, since a result may contain itself. */
function partsOf(value: unknown, seen: Set<object>): object[] {
  const parts: object[] = [];
  const add = (part: unknown) => {
    if (!isObject(part) || seen.has(part)) return;
    seen.add(part);
    parts.push(part);
  };
  add(value);
  for (let depth = 0, levelStart = 0; depth < DEEPEST && levelStart < parts.length; depth++) {
    const level = parts.slice(levelStart);
    levelStart = parts.length;
    for (const container of level) for (const part of contentsOf(container)) add(part);
  }
  return parts;
}

/** Only of the language's own containers, and with no getter called. Reading a class's fields may load them from a database. */
function contentsOf(value: object): Iterable<unknown> {
  if (Array.isArray(value)) return value as unknown[];
  const prototype: unknown = Object.getPrototypeOf(value);
  if (prototype === Object.prototype || prototype === null) {
    return Object.keys(value).map((key): unknown => Object.getOwnPropertyDescriptor(value, key)?.value);
  }
  if (types.isMap(value)) return [...value.keys(), ...value.values()];
  return types.isSet(value) ? value.values() : [];
}

function isObject(value: unknown): value is object {
  return typeof value === 'object' && value !== null;
}

function refuseUnfinished(unfinished: string | undefined): void {
  if (unfinished) {
    throw new InvalidError(
      `the work returned ${unfinished}, which would run after the release; await its end inside the callback`,
    );
  }
}

function describeUnfinishedPart(part: object): string | undefined {
  // A query builder runs each time that it is awaited, so awaiting it here would not cover the caller's `await`.
  if ('then' in part && typeof part.then === 'function' && !types.isPromise(part)) return 'queries that nothing has awaited';
  if (types.isGeneratorObject(part)) return 'a generator';
  return part instanceof ChildProcess && (part.exitCode ?? part.signalCode) === null ? 'a running process' : undefined;
}

/** As parts of a result these are no sign of work: the response to a finished HTTP call has its body as an open stream. */
function describeUnfinished(value: unknown): string | undefined {
  if (typeof value === 'function') return 'a function';
  if (!isObject(value)) return undefined;
  if (value instanceof Writable && !value.writableFinished && !value.destroyed) return 'an open stream';
  if (value instanceof ClientRequest) return value.destroyed ? undefined : 'an HTTP call';
  // Only a pipe shows work on a response. Its methods return it, and middleware may put its end off.
  if (value instanceof OutgoingMessage) return value.listenerCount('unpipe') > 0 ? 'an open stream' : undefined;
  if (value instanceof Readable) return value.readable ? 'an open stream' : undefined;
  if (Symbol.asyncIterator in value) return 'an async iterator';
  // Node exports no class for what `setTimeout` and `setImmediate` return.
  return 'hasRef' in value ? 'a timer' : undefined;
}
