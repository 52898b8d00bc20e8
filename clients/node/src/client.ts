// A connection to the place where locks are kept.

import { onAbort } from './abort.js';
import { Election } from './election.js';
import { BusyError, InvalidError } from './errors.js';
import type { Guard } from './guard.js';
import { type History, toHistory } from './history.js';
import { Job } from './job.js';
import { Link } from './link.js';
import type { Level, LockEvent, Metric } from './monitor.js';
import { newCaller, refuseInside } from './nesting.js';
import type { BreakOptions, CallOptions, ConnectOptions, ForgetOptions, JobOptions } from './options.js';
import type { ListenOptions, LockOptions, Names } from './options.js';
import { BREAK, CONNECT, FORGET, LISTEN, LOCK, readNames, readOptions, refuseExtra, text, time, token } from './options.js';
import type { Connected, Fields } from './protocol.js';
import { type RawStatus, type Status, toStatus } from './status.js';
import { confirm, optionsAndWork, runUnder, type Work } from './work.js';

/** Starts `turnlock serve`, and waits until it has reached the server. Make one client for the program. */
export async function connect(url: string | URL, options?: ConnectOptions): Promise<Client> {
  const { fields, signal } = readOptions(CONNECT, options);
  signal?.throwIfAborted();
  const link = new Link({ url: url instanceof URL ? url.href : text('the URL', url), ...fields });
  const session = link.session();
  const stopListening = signal && onAbort(signal, () => void link.close(0));
  session.keepAlive();
  try {
    return new Client(link, await session.connected);
  } finally {
    session.letExit();
    stopListening?.();
    signal?.throwIfAborted();
  }
}

/**
 * A child process renews the leases, so a blocked event loop costs no lock. If that process fails, its locks are lost,
 * and the next request starts another. Only a wait, or a callback under a lock, keeps Node alive.
 */
export class Client implements AsyncDisposable {
  /** The lease that the server has granted, in milliseconds. */
  readonly lease: number;
  readonly #grace: number;
  readonly #link: Link;

  /** @internal */
  constructor(link: Link, connected: Connected) {
    if (!(link instanceof Link)) throw new InvalidError('a client is not made with `new`; use `await connect(url)`');
    this.#link = link;
    this.lease = connected.lease_ms;
    this.#grace = connected.grace_ms;
  }

  /**
   * Runs `work` under the lock, and releases that once the work's promise has settled. A loss aborts the guard's signal.
   * The call then rejects with a `LostError`, but only after the work has ended.
   */
  withLock<T>(names: Names, work: Work<T>): Promise<T>;
  withLock<T>(names: Names, options: LockOptions, work: Work<T>): Promise<T>;
  async withLock<T>(names: Names, ...rest: [Work<T>] | [LockOptions, Work<T>]): Promise<T> {
    const [options, work] = optionsAndWork(rest);
    return await runUnder(await this.#acquire(names, options, newCaller()), work);
  }

  /** Waits for the lock. Declare the guard with `await using`, or release it in a `finally`. */
  async lock(names: Names, options?: LockOptions): Promise<Guard> {
    refuseExtra(arguments.length, 2);
    return confirm(this.#acquire(names, options));
  }

  /** The same without a wait: `null` if others are in the way. */
  async tryLock(names: Names, options?: Omit<LockOptions, 'timeout' | 'noWait'>): Promise<Guard | null> {
    refuseExtra(arguments.length, 2);
    try {
      return await confirm(this.#acquire(names, options, { try: true }));
    } catch (error) {
      if (error instanceof BusyError) return null;
      throw error;
    }
  }

  election(name: string): Election {
    return new Election(this.#link, name);
  }

  job(name: string, options?: JobOptions): Job {
    refuseExtra(arguments.length, 2);
    return new Job(this.#link, name, options);
  }

  /** The runs of a job. */
  async history(name: string, options?: CallOptions): Promise<History> {
    const { signal } = readOptions({}, options);
    return this.#link.session().ask({ op: 'history', name: text('the name', name) }, signal, toHistory);
  }

  /** Takes a job's lock, and deletes its record or one key of it. False if there was none. */
  async forget(name: string, options?: ForgetOptions): Promise<boolean> {
    const { fields, signal } = readOptions(FORGET, options);
    const request = { op: 'forget', name: text('the name', name), ...fields };
    const session = this.#link.session();
    refuseInside(session.origin, name);
    return session.ask(request, signal, (reply: { forgotten: boolean }) => reply.forgotten);
  }

  /** Who holds and awaits a lock. */
  async status(name: string, options?: CallOptions): Promise<Status> {
    const { signal } = readOptions({}, options);
    return this.#link.session().ask({ op: 'status', name: text('the name', name) }, signal, toStatus);
  }

  /** The same for each lock in use whose name starts with `prefix`. */
  async list(prefix = '', options?: CallOptions): Promise<Status[]> {
    const { signal } = readOptions({}, options);
    const request = { op: 'list', prefix: text('the prefix', prefix) };
    return this.#link.session().ask(request, signal, (reply: { locks: RawStatus[] }) => reply.locks.map(toStatus));
  }

  /** Tells the holder with this token to stop, and waits until it has gone. False if it had gone before. */
  async breakLock(name: string, holder: bigint | string, options?: BreakOptions): Promise<boolean> {
    const { fields, signal } = readOptions(BREAK, options);
    const request = { op: 'break', name: text('the name', name), token: token(holder), ...fields };
    return this.#link.session().ask(request, signal, (reply: { broken: boolean }) => reply.broken);
  }

  /** The counters and timings of this client. They begin again at 0 if its `turnlock serve` fails. */
  async metrics(options?: CallOptions): Promise<Metric[]> {
    const { signal } = readOptions({}, options);
    return this.#link.session().ask({ op: 'metrics' }, signal, (reply: { metrics: Metric[] }) => reply.metrics);
  }

  /** The same in Prometheus's text format. */
  async metricsText(options?: CallOptions): Promise<string> {
    const { signal } = readOptions({}, options);
    return this.#link.session().ask({ op: 'metrics' }, signal, (reply: { text: string }) => reply.text);
  }

  /** Calls `receive` with each event of this client, until the function that is returned is called. What it throws is a warning. */
  listen(receive: (event: LockEvent) => unknown, options?: ListenOptions): () => void {
    if (typeof receive !== 'function') throw new InvalidError('the listener must be a function, and come before the options');
    const { fields, signal } = readOptions(LISTEN, options);
    signal?.throwIfAborted();
    const stop = this.#link.listen(receive, (fields.level ?? 'debug') as Level);
    const ignoreSignal = signal && onAbort(signal, stop);
    return () => {
      ignoreSignal?.();
      stop();
    };
  }

  /** Fails the waiters, tells the holders, and waits until they have released or `grace` milliseconds have passed. */
  async shutdown(grace: number): Promise<void> {
    await this.#link.close(time('the grace', grace));
  }

  /** A shutdown with the usual grace, which is a sixth of the lease. It ends at once if nothing is held. */
  close(): Promise<void> {
    return this.#link.close(this.#grace);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  #acquire(names: unknown, options: unknown, fixed?: Fields): Promise<Guard> {
    const [list, field] = readNames(names);
    const { fields, signal } = readOptions(LOCK, options);
    return this.#link.acquire(Object.assign({ op: 'lock' }, field, fields, fixed), list, signal);
  }
}
