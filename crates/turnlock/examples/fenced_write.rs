//! Adds to a balance in MySQL, so that not even a frozen holder can overwrite a later one.
//!
//! `cargo run --example fenced_write -- mysql://user:password@host/database`

use std::error::Error;

use mysql_async::prelude::Queryable;
use mysql_async::{Conn, OptsBuilder};

pub(crate) async fn run(url: &str) -> Result<i64, Box<dyn Error>> {
    let locks = turnlock::connect(url).await?;
    // Count the rows that a statement matched, whether or not it changed them.
    let options = OptsBuilder::from_opts(mysql_async::Opts::from_url(url)?).client_found_rows(true);
    let mut db = Conn::new(options).await?;
    db.query_drop("CREATE TABLE IF NOT EXISTS accounts (id INT PRIMARY KEY, balance BIGINT, fence BIGINT)")
        .await?;
    db.query_drop("INSERT IGNORE INTO accounts VALUES (7, 0, 0)").await?;

    let guard = locks.lock("account/7").await?;
    let token = i64::from(guard.token());

    // Stamp before reading: from here on, no earlier holder can write.
    db.exec_drop("UPDATE accounts SET fence = ? WHERE id = 7 AND fence <= ?", (token, token)).await?;
    let balance: i64 =
        db.query_first("SELECT balance FROM accounts WHERE id = 7").await?.ok_or("no account")?;
    db.exec_drop("UPDATE accounts SET balance = ? WHERE id = 7 AND fence = ?", (balance + 10, token)).await?;
    if db.affected_rows() == 0 {
        return Err("a later holder has stamped the account, so nothing was written".into());
    }

    guard.release().await?;
    Ok(balance + 10)
}

#[tokio::main]
pub(crate) async fn main() -> Result<(), Box<dyn Error>> {
    let url = std::env::args().nth(1).ok_or("give the URL of a MySQL database")?;
    println!("the balance is now {}", run(&url).await?);
    Ok(())
}
