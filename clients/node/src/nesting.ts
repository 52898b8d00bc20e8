// Knows which locks the running code is inside, so that it never waits for itself.

import { AsyncLocalStorage } from 'node:async_hooks';

import { InvalidError } from './errors.js';
import type { Guard } from './guard.js';
import type { Request } from './protocol.js';
import type { Session } from './session.js';

interface Block {
  guard: Guard;
  /**
   * False for `await using`. In an async function that was handed its guard, that runs before the first `await`, and so
   * also takes in the function's caller. Such a block can refuse a request, but must not let one in.
   */
  isExact: boolean;
  /** Whether a request that has re-entered this block's lock is still under way. */
  isReentered?: () => boolean;
}

const around = new AsyncLocalStorage<readonly Block[]>();

/** A timer can outlive the block that set it, and is then inside that lock no longer. */
function enclosing(): Block[] {
  return around.getStore()?.filter((block) => !block.guard.isReleased) ?? [];
}

let lastCaller = 0;

/**
 * For a lock with a callback. What that asks for has the same caller, which is how `status` tells a deadlock from tasks
 * that run side by side. Nothing shows whose a bare guard is, so those are all the program's.
 */
export function newCaller(): { caller: number } {
  return { caller: ++lastCaller };
}

export function runInside<T>(guard: Guard, work: () => T): T {
  return around.run([...enclosing(), { guard, isExact: true }], work);
}

/** Puts the rest of the calling async function inside the lock. */
export function enter(guard: Guard): void {
  const blocks = enclosing();
  if (!blocks.some((block) => block.guard === guard)) around.enterWith([...blocks, { guard, isExact: false }]);
}

/** Sends a request for `names`, with the locks of those names that the calling code is inside. */
export function askNested<T extends Guard | undefined>(
  origin: Session['origin'],
  asked: Request,
  names: string[],
  ask: (request: Request) => Promise<T>,
): Promise<T> {
  if (!around.getStore()) return ask(asked);
  const all = enclosing();
  const innermost = all.at(-1);
  const request: Request = innermost ? { ...asked, caller: innermost.guard.caller } : asked;
  const blocks = all.filter((block) => holdsAny(block, origin, names));
  const own = blocks.filter(({ guard }) => guard.session.origin.client === origin.client);
  const parent = own.at(-1);
  if (blocks[0] && !parent && waitsForAllHolders(request)) {
    throw refusal(blocks[0], 'the calling code holds it through another client, and would wait for itself; share one client');
  }
  if (!parent) return ask(request);

  // After a loss the request would be granted anew, and look like a re-entry.
  for (const { guard } of own) guard.check();
  const nested = { ...request, within: own.map(({ guard }) => guard.id) };
  // Inside a writer even a reader takes its turn, since another task there may be writing.
  const areAllReaders = request.shared && own.every(({ guard }) => guard.isShared);
  if (request.reentrant && !areAllReaders) return reenter(parent, () => ask(nested));
  return parent.isExact ? ask(nested) : ask(nested).catch(mentionDetach);
}

/** For a call that takes a lock for a moment, and cannot re-enter it. */
export function refuseInside(origin: Session['origin'], name: string): void {
  const block = enclosing().find((each) => holdsAny(each, origin, [name]));
  if (block) throw refusal(block, 'the calling code holds it, and would wait for itself; call this after the block');
}

function holdsAny({ guard }: Block, origin: Session['origin'], names: string[]): boolean {
  return guard.session.origin.url === origin.url && names.some((name) => guard.tokens.has(name));
}

function waitsForAllHolders(request: Request): boolean {
  return request.timeout_ms === undefined && !['try', 'shared', 'permits', 'any'].some((field) => request[field]);
}

/** Tasks side by side in one block would all share its grant, and each believe itself alone. */
function reenter<T extends Guard | undefined>(parent: Block, ask: () => Promise<T>): Promise<T> {
  if (!parent.isExact) throw refusal(parent, '`await using` cannot be re-entered; take the outer lock with `withLock`');
  if (parent.isReentered?.()) throw refusal(parent, 'another task of this block has re-entered it; let them take turns');
  const granted = ask();
  parent.isReentered = () => true;
  granted.then(
    (guard) => (parent.isReentered = () => guard?.isReleased === false),
    () => (parent.isReentered = () => false),
  );
  return granted;
}

function mentionDetach(error: unknown): never {
  if (!(error instanceof InvalidError)) throw error;
  throw new InvalidError(`${error.message}. If another task has the guard, hand it over with \`detach()\``, error.lock);
}

function refusal({ guard }: Block, why: string): InvalidError {
  return new InvalidError(`lock ${JSON.stringify(guard.name)}: ${why}`, guard.name);
}
