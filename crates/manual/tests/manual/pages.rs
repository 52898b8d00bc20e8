//! The Rust blocks of the manual run. `build.rs` collects them.

#![allow(unused, reason = "examples name results to show what they are")]

use std::time::Duration;

macro_rules! example {
    ($name:ident, |$client:ident, $url:ident| { $($body:tt)* }) => {
        #[tokio::test]
        async fn $name() -> Result<(), Box<dyn std::error::Error>> {
            let (_directory, $url) = crate::scratch();
            let $client = turnlock::connect(&$url).await?;
            $($body)*
            Ok(())
        }
    };
}

include!(concat!(env!("OUT_DIR"), "/pages.rs"));
