//! Turns every Rust block of the manual into a test.
//!
//! A block is the body of an async function that returns a `Result`. It finds a connected `client` and
//! `Duration` in scope, and any URL that it connects to is replaced by a scratch directory.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

fn main() {
    let root = Path::new("../..");
    let mut pages = vec![root.join("README.md"), root.join("README.zh-CN.md")];
    for watched in pages.iter().chain([&root.join("docs")]) {
        println!("cargo::rerun-if-changed={}", watched.display());
    }
    let docs = fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    pages.extend(docs.filter(|path| path.extension().is_some_and(|extension| extension == "md")));

    let mut tests = String::new();
    for page in pages {
        let stem = page.file_stem().unwrap().to_string_lossy().to_lowercase().replace(['.', '-'], "_");
        let text = fs::read_to_string(&page).unwrap();
        for (index, rest) in text.split("```rust\n").skip(1).enumerate() {
            let block = with_scratch_url(rest.split_once("```").unwrap().0);
            writeln!(tests, "example! {{ {stem}_{index}, |client, url| {{\n{block}}} }}").unwrap();
        }
    }
    fs::write(PathBuf::from(env::var_os("OUT_DIR").unwrap()).join("pages.rs"), tests).unwrap();
}

fn with_scratch_url(block: &str) -> String {
    let is_url = |text: &str| text.starts_with("local:") || text.contains("://");
    let piece = |(index, text): (usize, &str)| match index % 2 {
        0 => text.to_owned(),
        _ if is_url(text) => "&url".to_owned(),
        _ => format!("\"{text}\""),
    };
    block.split('"').enumerate().map(piece).collect()
}
