//! Tests of the `turnlock` binary, with real processes, servers and terminals.

mod pages;
mod run;
mod support;
