//! How fast a SQL server answers turnlock's calls when no client code runs between them.
//!
//! It records the bytes of a real client's grants and releases, and then sends them again and again on that client's
//! connection, with new ids each time. No client that makes these calls can be faster.

use std::cell::RefCell;
use std::io::{Read, Write};
use std::net;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::try_join_all;
use testbed::{Server, unique};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use uuid::Uuid;
use uuid::fmt::Hyphenated;

use crate::Options;
use crate::contender::{Contender, Entrant, Load};
use crate::report::Report;
use crate::rounds::{Spread, interleave};
use crate::sites::{Backend, Sites};

const PEERS: [(Backend, Entrant); 2] =
    [(Backend::MySql, Entrant::PrimaryKey), (Backend::Postgres, Entrant::InsertRow)];

const CELLS: [(&str, Load); 2] = [("names", Load::NAMES), ("1x1", Load::of(1, 1))];

/// So many bytes at the end of a reply are the same each time, and say that nothing follows.
const ENDING: usize = 11;

/// How often a client may try to add all its names in one call, and to remove them in one.
const MOST_TRIES: usize = 50;

/// A client waits for its callers for one round trip at most. So the relay is slow, and the client's `spin` long.
const DELAY: Duration = Duration::from_millis(10);

pub(crate) fn run(options: &Options, sites: &Sites, report: &mut Report) -> Result<()> {
    let mut rows = Vec::new();
    for (backend, peer) in PEERS {
        let name = format!("bare/{}", backend.name());
        if !options.selects(&name) {
            continue;
        }
        eprintln!("{name}");
        let server = sites.server(backend).context("it is a server")?;
        let start = |lock| Contender::start(lock, &server.url(), sites);
        let contenders = [Some(start(Entrant::Turnlock)?), None, Some(start(peer)?)];
        for (cell, load) in CELLS {
            let rate = |contender: &Option<Contender>| match contender {
                Some(contender) => Ok(contender.run(load, options.lead(), options.span)?.rate),
                None => bare_rate(server, load, options),
            };
            let rates = interleave(&contenders, |_| options.rounds(true), rate)?;
            let mut row = vec![backend.title().into(), cell.into()];
            row.extend(rates.iter().map(|rates| Spread::of(rates).text()));
            row.extend([(0, 1), (1, 2)].map(|(a, b)| Spread::of_ratios(&rates[a], &rates[b]).ratio_text()));
            rows.push(row);
        }
    }
    let header =
        ["Backend", "Cell", "turnlock", "Its calls, bare", "Insert a row", "turnlock ÷ bare", "Bare ÷ row"];
    report.table("The limit on SQL, in grants a second", &header, rows)
}

fn bare_rate(server: &Server, load: Load, options: &Options) -> Result<f64> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let record = |_| runtime.block_on(Recording::make(server, load.tasks));
    let recordings = (0..load.clients).map(record).collect::<Result<Vec<_>>>()?;
    thread::scope(|scope| {
        let replay = |mut recording: Recording| {
            scope.spawn(move || recording.replay(options.lead()).and_then(|_| recording.replay(options.span)))
        };
        let threads: Vec<_> = recordings.into_iter().map(replay).collect();
        let rates = threads.into_iter().map(|thread| thread.join().ok().context("a replay has panicked")?);
        Ok(rates.sum::<Result<f64>>()? * load.tasks as f64)
    })
}

struct Exchange {
    request: Vec<u8>,
    reply: Vec<u8>,
}

/// One grant and one release of each of a client's names.
struct Recording {
    socket: net::TcpStream,
    exchanges: Vec<Exchange>,
    /// The first digits of the ids in the latest round.
    id_start: u32,
}

impl Recording {
    async fn make(server: &Server, names: usize) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let url = server.url().replace(&server.addr().to_string(), &listener.local_addr()?.to_string());
        let (mut socket, exchanges) = (TcpStream::connect(server.addr()).await?, RefCell::new(Vec::new()));
        socket.set_nodelay(true)?;
        let names: Vec<_> = (0..names).map(|_| unique("bare")).collect();
        let use_locks = async {
            let client = turnlock::connect(format!("{url}?spin=2ms")).await?;
            for round in 0..MOST_TRIES {
                exchanges.borrow_mut().clear();
                let guards = try_join_all(names.iter().map(|name| client.lock(name).into_future())).await?;
                try_join_all(guards.into_iter().map(turnlock::Guard::release)).await?;
                // The first round also has what a new client does only once.
                if round > 0 && exchanges.borrow().len() == 2 {
                    return Ok(client);
                }
            }
            bail!(
                "in {MOST_TRIES} tries, the client never took all its names in one call; try a quieter machine"
            )
        };
        let _client = tokio::select! {
            client = use_locks => client?,
            ended = relay(&listener, &mut socket, &exchanges) => bail!("the relay has ended: {ended:?}"),
        };
        let socket = socket.into_std()?;
        socket.set_nonblocking(false)?;
        socket.set_read_timeout(Some(testbed::PATIENCE))?;
        Ok(Self { socket, exchanges: exchanges.into_inner(), id_start: 0 })
    }

    /// Gives the rounds a second.
    fn replay(&mut self, time: Duration) -> Result<f64> {
        let (start, mut rounds, mut chunk) = (Instant::now(), 0, vec![0; 1 << 16]);
        let ids: Vec<_> = self.exchanges.iter().map(|exchange| places_of_ids(&exchange.request)).collect();
        while start.elapsed() < time {
            // An id that came again would make the server look through all its earlier, deleted rows.
            self.id_start += 1;
            let digits = format!("{:08x}", self.id_start);
            for (Exchange { request, reply }, ids) in self.exchanges.iter_mut().zip(&ids) {
                ids.iter().for_each(|&at| request[at..at + digits.len()].copy_from_slice(digits.as_bytes()));
                self.socket.write_all(request)?;
                let (ending, mut received) = (&reply[reply.len().saturating_sub(ENDING)..], Vec::new());
                while !received.ends_with(ending) {
                    let last = || received[received.len().saturating_sub(200)..].escape_ascii();
                    let length = self.socket.read(&mut chunk);
                    let length =
                        length.with_context(|| format!("the server answered differently: {}", last()))?;
                    ensure!(length > 0, "the server has closed the connection");
                    received.extend(&chunk[..length]);
                }
            }
            rounds += 1;
        }
        Ok(f64::from(rounds) / start.elapsed().as_secs_f64())
    }
}

/// Where each UUID begins.
fn places_of_ids(request: &[u8]) -> Vec<usize> {
    let is_id = |text: &[u8]| Uuid::try_parse_ascii(text).is_ok();
    request
        .windows(Hyphenated::LENGTH)
        .enumerate()
        .filter(|(_, text)| is_id(text))
        .map(|(at, _)| at)
        .collect()
}

/// Joins the first client to the server, and notes what they say.
async fn relay(
    listener: &TcpListener,
    server: &mut TcpStream,
    exchanges: &RefCell<Vec<Exchange>>,
) -> Result<()> {
    let (mut client, _) = listener.accept().await?;
    client.set_nodelay(true)?;
    loop {
        let mut heard = Exchange { request: Vec::with_capacity(1 << 16), reply: Vec::with_capacity(1 << 16) };
        let length = tokio::select! {
            length = client.read_buf(&mut heard.request) => length?,
            length = server.read_buf(&mut heard.reply) => length?,
        };
        ensure!(length > 0, "one side has hung up");
        if !heard.request.is_empty() {
            tokio::time::sleep(DELAY).await;
        }
        server.write_all(&heard.request).await?;
        client.write_all(&heard.reply).await?;
        let mut exchanges = exchanges.borrow_mut();
        match exchanges.last_mut() {
            Some(last) if heard.request.is_empty() => last.reply.extend(heard.reply),
            Some(last) if last.reply.is_empty() => last.request.extend(heard.request),
            _ => exchanges.push(heard),
        }
    }
}
