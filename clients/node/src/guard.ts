// A lock that has been granted.

import { once } from 'node:events';

import { InvalidError, type Loss, LostError, type TurnlockError, warn } from './errors.js';
import { enter } from './nesting.js';
import type { Granted, Request } from './protocol.js';
import type { Session } from './session.js';

/** @internal How the callback under a lock has ended. */
export type Ending = { finished: true } | { finished: false; cause: unknown };

/** A lock that is held until it is released or lost, whether or not anything refers to it. */
export class Guard implements AsyncDisposable {
  /** The lock's name. Of several it is the first, and with `any` the one that was granted. */
  readonly name: string;
  readonly #grant: Granted;
  #tokens: ReadonlyMap<string, bigint> | undefined;
  readonly #session: Session;
  readonly #isJob: boolean;
  readonly #isShared: boolean;
  readonly #caller: unknown;
  #loss: Loss | undefined;
  /** Both are dropped once they settle: a promise keeps the guards of the block that made it, and those keep theirs. */
  #releasing: Promise<void> | undefined;
  #watching: Promise<LostError | undefined> | undefined;
  #isReleased = false;
  #isDetached = false;
  /** Made on demand, since a signal costs more than all the rest of a guard. */
  #controller: AbortController | undefined;

  /** @internal */
  constructor(session: Session, request: Request, grant: Granted) {
    this.name = grant.name;
    this.#grant = grant;
    this.#session = session;
    this.#isJob = request.op === 'job';
    this.#isShared = request.shared === true;
    this.#caller = request.caller;
    session.holders.set(grant.id, this);
    // Callers destructure their guard.
    this.isHeld = this.isHeld.bind(this);
    this.check = this.check.bind(this);
    this.lost = this.lost.bind(this);
    this.release = this.release.bind(this);
  }

  /** The fencing token of each name that the guard holds. */
  get tokens(): ReadonlyMap<string, bigint> {
    const { name, token, tokens } = this.#grant;
    this.#tokens ??= new Map(Object.entries(tokens ?? { [name]: token }).map(([each, text]) => [each, BigInt(text)]));
    return this.#tokens;
  }

  /** The fencing token, which is greater than that of every earlier conflicting grant of this name. */
  get token(): bigint {
    if (this.#grant.tokens && this.tokens.size > 1) {
      throw new InvalidError('the guard holds several locks, each with its own token; use `tokens`');
    }
    return BigInt(this.#grant.token);
  }

  /**
   * Aborts with a `LostError` when the lock is lost, and with an `AbortError` when it is released. It is right at the
   * first look after the event loop was blocked, which a signal made from it by `AbortSignal.any` is not.
   */
  get signal(): AbortSignal {
    if (!this.#controller) {
      this.#controller = lookingController(() => this.isHeld());
      this.#abortIfOver();
    }
    return this.#controller.signal;
  }

  /** Whether the lock is still ours. After the event loop was blocked, it asks before it answers. */
  isHeld(): boolean {
    if (this.#isOver()) return false;
    this.#session.catchUp();
    if (this.#session.loss) this.loseWithSession(this.#session.loss);
    return !this.#isOver();
  }

  /** Throws unless the lock is held: a `LostError`, or an `InvalidError` if it has been released. */
  check(): void {
    if (this.isHeld()) return;
    if (this.#loss) throw new LostError(this.#loss, this.name);
    throw new InvalidError(`${this.#subject()} has been released; await the work before its block ends`, this.name);
  }

  /** Waits for the loss, or yields nothing after a release. Meanwhile it keeps the process alive. */
  lost(): Promise<LostError | undefined> {
    return this.isHeld() ? (this.#watching ??= this.#watch()) : Promise.resolve(this.#lostError());
  }

  /**
   * Releases the lock, and waits until the next holder can have it. It rejects with a `LostError` if the lock had been
   * lost. A server that is out of reach is only a warning, since the lock then expires. A second call only waits.
   */
  release(): Promise<void> {
    if (this.#isJob && !this.#isReleased) {
      return Promise.reject(new InvalidError('a job is released when its callback ends; return from that', this.name));
    }
    return this.end();
  }

  /** For a guard that is handed to another task: its `await using` then puts no code inside the lock. */
  detach(): this {
    this.#isDetached = true;
    return this;
  }

  /** `await using` reads this as its block begins, which is the one moment to learn what code is inside the lock. */
  get [Symbol.asyncDispose](): () => Promise<void> {
    if (#session in this && !this.#isDetached) enter(this);
    return () => this.release();
  }

  /** @internal A callback that was written for node-redlock takes its guard for a signal. */
  get aborted(): boolean {
    return !this.isHeld();
  }

  /** @internal */
  get isReleased(): boolean {
    return this.#isReleased;
  }

  /** @internal */
  get id(): number {
    return this.#grant.id;
  }

  /** @internal */
  get isShared(): boolean {
    return this.#isShared;
  }

  /** @internal */
  get caller(): unknown {
    return this.#caller;
  }

  /** @internal */
  get session(): Session {
    return this.#session;
  }

  /** @internal */
  lose(loss: Loss): void {
    if (this.#isOver()) return;
    this.#loss = loss;
    this.#abortIfOver();
  }

  /** @internal */
  loseWithSession(loss: Loss): void {
    this.lose({ ...loss, message: `${this.#subject()}: ${loss.message}` });
  }

  /** @internal */
  end(ending?: Ending): Promise<void> {
    if (this.#isReleased) return Promise.allSettled([this.#releasing]).then(() => undefined);
    this.#isReleased = true;
    this.#session.holders.delete(this.id);
    // What still runs under the signal is told before the lock goes.
    this.#abortIfOver();
    return (this.#releasing = this.#sendRelease(ending));
  }

  async #sendRelease(ending: Ending | undefined): Promise<void> {
    const wasSure = this.#session.isSure && !this.#session.loss;
    const succeeded = this.#isJob ? ending?.finished : undefined;
    let failure: TurnlockError | undefined;
    try {
      await this.#session.ask({ op: 'release', lock: this.id, succeeded }, undefined, () => undefined);
    } catch (error) {
      failure = error as TurnlockError;
      if (failure instanceof LostError) this.#loss ??= failure;
      // With no answer from `serve`, only our own clock can say that the work ended in time.
      else if (!wasSure) this.#loss ??= this.#session.loss;
    }
    this.#releasing = undefined;
    if (this.#loss) throw new LostError(this.#loss, this.name, ending);
    // The job's end is not on record, so it may run again.
    if (failure && succeeded) throw failure;
    if (failure && failure.kind !== 'closed') {
      warn(failure.lock ? failure.message : `${this.#subject()} may stay taken until its lease ends: ${failure.message}`);
    }
  }

  async #watch(): Promise<LostError | undefined> {
    this.#session.keepAlive();
    const { signal } = this;
    if (!signal.aborted) await once(signal, 'abort');
    this.#session.letExit();
    this.#watching = undefined;
    return this.#lostError();
  }

  #lostError(): LostError | undefined {
    return this.#loss && new LostError(this.#loss, this.name);
  }

  #isOver(): boolean {
    return this.#isReleased || this.#loss !== undefined;
  }

  #abortIfOver(): void {
    if (this.#loss) this.#controller?.abort(new LostError(this.#loss, this.name));
    else if (this.#isReleased) this.#controller?.abort(new DOMException(`${this.#subject()} was released`, 'AbortError'));
  }

  #subject(): string {
    return `lock ${JSON.stringify(this.name)}`;
  }
}

/** Its signal calls `look` before it answers. A plain one would say "not aborted" until the event loop turns. */
function lookingController(look: () => unknown): AbortController {
  const controller = new AbortController();
  const { signal } = controller;
  const afterLook = (property: string) => ({
    configurable: true,
    get: (): unknown => {
      look();
      return Reflect.get(AbortSignal.prototype, property, signal);
    },
  });
  Object.defineProperties(signal, { aborted: afterLook('aborted'), throwIfAborted: afterLook('throwIfAborted') });
  return controller;
}
