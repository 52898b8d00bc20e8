//! Of all the copies of this program, one works. After a loss it campaigns again.
//!
//! `cargo run --example singleton_worker -- [URL]`, then try `turnlock break worker`.

use std::convert::Infallible;
use std::time::Duration;

use turnlock::{Error, ErrorKind, Token};

pub(crate) async fn run(url: &str) -> Result<Infallible, Error> {
    let election = turnlock::connect(url).await?.election("worker");
    loop {
        // `run` drops the work as soon as the leadership is lost.
        match election.campaign(format!("process {}", std::process::id())).run(work).await {
            Err(error) if error.kind() == ErrorKind::Lost => eprintln!("{error}"),
            outcome => return outcome,
        }
    }
}

async fn work(term: Token) -> Infallible {
    loop {
        println!("working in term {term}");
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

#[tokio::main]
pub(crate) async fn main() -> Result<(), Error> {
    run(&std::env::args().nth(1).unwrap_or("local:".into())).await.map(drop)
}
